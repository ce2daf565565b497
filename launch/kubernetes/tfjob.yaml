# A chief and one more worker, which meet through the operator's TF_CONFIG. No MPI is involved.
# For more workers, raise Worker's replicas.
# For GPUs use the CUDA image, and add nvidia.com/gpu: 1 to the limits.
#
# For Kubeflow's legacy Training Operator (v1, up to release 1.9). Kubeflow Trainer v2 has no TFJob.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # only the job's pods reach each other, if the cluster's network plugin enforces it
metadata:
  name: densedemo-tf
spec:
  podSelector: &job
    matchLabels: {app: densedemo-tf}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *job
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: densedemo-tf
data:
  job.toml: |
    data_filename = "/data/data.file"
    checkpoint_dir = "/data/checkpoints"
    resume = true
    save_minutes = 15
    intra = 4 # the CPUs below; TensorFlow would count the whole node's
---
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: densedemo-tf
spec:
  runPolicy:
    cleanPodPolicy: Running # or the workers of a failed job would go on retrying
    backoffLimit: 20 # failures of the job; see retry.sh
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure # when one pod goes, all end, start again and resume
      template:
        metadata: &metadata
          labels: {app: densedemo-tf}
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          terminationGracePeriodSeconds: &grace 300 # for the last checkpoint
          topologySpreadConstraints: &spread
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: {app: densedemo-tf}
          containers:
            - name: tensorflow # the operator looks for this name
              image: &image densedemo
              args: &args
                - python
                - -m
                - densedemo.run_sok_mpi
                - --config=/etc/densedemo/job.toml
              resources: &resources
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: job, mountPath: /etc/densedemo}
                - {name: data, mountPath: /data}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - name: job
              configMap: {name: densedemo-tf}
            - name: data
              persistentVolumeClaim: {claimName: densedemo}
            - name: shm # for NCCL; a container's own has 64 MB
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
    Worker:
      replicas: 1
      restartPolicy: ExitCode # a pod that is evicted or out of memory is replaced; see retry.sh
      template: # the chief's, but for the command
        metadata: *metadata
        spec:
          terminationGracePeriodSeconds: *grace
          topologySpreadConstraints: *spread
          containers:
            - name: tensorflow
              image: *image
              command: [tini, --, /opt/densedemo/launch/kubernetes/retry.sh]
              args: *args
              resources: *resources
              volumeMounts: *mounts
          volumes: *volumes

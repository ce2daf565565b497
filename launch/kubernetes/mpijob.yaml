# Two worker pods of one process each. -n is replicas times slotsPerWorker.
# For GPUs use the CUDA image, and give the workers a limit of nvidia.com/gpu: slotsPerWorker.
# Kubeflow fails this job if its launcher is evicted, or a worker under node pressure. To resume it:
#   kubectl replace --force -f launch/kubernetes/mpijob.yaml
# tfjob.yaml outlives both.
#
# For Kubeflow's legacy Training Operator (v1, up to release 1.9). Kubeflow Trainer v2 has no MPIJob.
# The separate MPI Operator's MPIJob, kubeflow.org/v2beta1, is another resource too.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # only the job's pods reach each other, if the cluster's network plugin enforces it
metadata:
  name: densedemo-mpi
spec:
  podSelector: &job
    matchLabels: {app: densedemo-mpi}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *job
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: densedemo-mpi
data:
  job.toml: |
    data_filename = "/data/data.file"
    checkpoint_dir = "/data/checkpoints"
    resume = true
    save_minutes = 15
    intra = 4 # a process's share of the CPUs below
---
apiVersion: kubeflow.org/v1
kind: MPIJob
metadata:
  name: densedemo-mpi
spec:
  slotsPerWorker: 1
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 20 # restarts of the launcher; a failure leaves the worker pods running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure # it starts the workers again, and they resume
      template:
        metadata:
          labels: {app: densedemo-mpi}
          annotations:
            sidecar.istio.io/inject: "false"
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          terminationGracePeriodSeconds: 300 # for the last checkpoint
          containers:
            - name: launcher
              image: densedemo
              args:
                - /opt/densedemo/launch/mpiexec.sh
                - -n2
                - -ieth0
                - python
                - -m
                - densedemo.run_sok_horovod
                - --config=/etc/densedemo/job.toml
              resources: # a pod that asks for nothing is among the first that a full node evicts
                limits: {cpu: "1", memory: 1Gi}
    Worker:
      replicas: 2
      restartPolicy: OnFailure # under Never, one killed container would fail the job
      template:
        metadata:
          labels: {app: densedemo-mpi}
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          terminationGracePeriodSeconds: 300
          topologySpreadConstraints:
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: {app: densedemo-mpi, training.kubeflow.org/replica-type: worker}
          containers:
            - name: worker
              image: densedemo
              command: [tini, --, /opt/densedemo/launch/kubernetes/mpi_worker.sh]
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: job, mountPath: /etc/densedemo}
                - {name: data, mountPath: /data}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: job
              configMap: {name: densedemo-mpi}
            - name: data
              persistentVolumeClaim: {claimName: densedemo}
            - name: shm # for NCCL and MPI within a pod; a container's own has 64 MB
              emptyDir: {medium: Memory, sizeLimit: 2Gi}

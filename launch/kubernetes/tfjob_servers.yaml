# Training on CPUs: a chief, ten workers, four parameter servers and an evaluator.
# Every pod runs the same command, and takes its role from the operator's TF_CONFIG.
# It is synchronous; add `async = true` to job.toml if slow workers should not hold up the others.
# The pods start once the job's secret exists:
#   kubectl create secret generic densedemo-ps --from-literal=secret="$(openssl rand -hex 32)"
#
# For Kubeflow's legacy Training Operator (v1, up to release 1.9). Kubeflow Trainer v2 has no TFJob.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy # only the job's pods reach each other, if the cluster's network plugin enforces it
metadata:
  name: densedemo-ps
spec:
  podSelector: &job
    matchLabels: {app: densedemo-ps}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *job
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: densedemo-ps
data:
  job.toml: |
    data_filename = "/data/data.file"
    eval_fraction = 0.1
    checkpoint_dir = "/data/checkpoints"
    resume = true
    save_minutes = 15
    intra = 4 # the CPUs below; TensorFlow would count the whole node's
---
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: densedemo-ps
spec:
  runPolicy:
    cleanPodPolicy: Running # or the pods of a failed job would go on retrying
    backoffLimit: 20 # failures of the job; see retry.sh
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure # after losing a server it ends, starts again and resumes
      template:
        metadata: &metadata
          labels: {app: densedemo-ps}
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          terminationGracePeriodSeconds: &grace 300 # for the last checkpoint
          containers:
            - name: tensorflow # the operator looks for this name
              image: &image densedemo
              args: &args
                - python
                - -m
                - densedemo.run_ps
                - --config=/etc/densedemo/job.toml
              env: &env
                - name: DENSEDEMO_JOB_SECRET
                  valueFrom:
                    secretKeyRef: {name: densedemo-ps, key: secret}
              resources: &small
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts: &mounts
                - {name: job, mountPath: /etc/densedemo}
                - {name: data, mountPath: /data}
          volumes: &volumes
            - name: job
              configMap: {name: densedemo-ps}
            - name: data
              persistentVolumeClaim: {claimName: densedemo}
    Worker: # these may lie on pre-emptible nodes
      replicas: 10
      restartPolicy: ExitCode # a pod that is evicted or out of memory is replaced; see retry.sh
      template:
        metadata: *metadata
        spec:
          terminationGracePeriodSeconds: *grace
          containers:
            - name: tensorflow
              image: *image
              command: &retrying [tini, --, /opt/densedemo/launch/kubernetes/retry.sh]
              args: *args
              env: *env
              resources: *small
              volumeMounts: *mounts
          volumes: *volumes
    PS:
      replicas: 4
      restartPolicy: ExitCode
      template: &large
        metadata: *metadata
        spec:
          terminationGracePeriodSeconds: *grace
          containers:
            - name: tensorflow
              image: *image
              command: *retrying
              args: *args
              env: *env
              resources:
                limits: {cpu: "4", memory: 32Gi} # a quarter of the rows and their optimizer state
              volumeMounts: *mounts
          volumes: *volumes
    Evaluator: # it holds all rows, without their state. Remove it if no pod has room for that.
      replicas: 1
      restartPolicy: ExitCode
      template: *large

# Two worker pods of one process each. -n is replicas times slotsPerWorker.
# For GPUs use the CUDA image, and give the workers a limit of nvidia.com/gpu: slotsPerWorker.
apiVersion: kubeflow.org/v1
kind: MPIJob
metadata:
  name: densedemo-mpi
spec:
  slotsPerWorker: 1
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 20
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure # it starts the workers again, and they resume
      template:
        metadata:
          annotations: {sidecar.istio.io/inject: "false"}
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
                - --data_filename=/data/data.file
                - --checkpoint_dir=/data/checkpoints
                - --resume
                - --save_minutes=15
                - --intra=4 # a process's share of the CPUs below
    Worker:
      replicas: 2
      template:
        metadata:
          labels: {app: densedemo-mpi}
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          topologySpreadConstraints:
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: {app: densedemo-mpi}
          containers:
            - name: worker
              image: densedemo
              command: [tini, --, sleep, infinity]
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: densedemo}

# A chief and one more worker, which meet through the operator's TF_CONFIG. No MPI is involved.
# For GPUs use the CUDA image, and add nvidia.com/gpu: 1 to the limits.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: densedemo-tf
spec:
  runPolicy:
    backoffLimit: 20
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure # when one pod goes, all end, start again and resume
      template: &pod
        metadata:
          labels: {app: densedemo-tf}
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          terminationGracePeriodSeconds: 300 # for the last checkpoint
          topologySpreadConstraints:
            - maxSkew: 1
              topologyKey: kubernetes.io/hostname
              whenUnsatisfiable: ScheduleAnyway
              labelSelector:
                matchLabels: {app: densedemo-tf}
          containers:
            - name: tensorflow # the operator looks for this name
              image: densedemo
              args:
                - python
                - -m
                - densedemo.run_sok_mpi
                - --data_filename=/data/data.file
                - --checkpoint_dir=/data/checkpoints
                - --resume
                - --save_minutes=15
                - --intra=4 # the CPUs below; TensorFlow would count the whole node's
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: densedemo}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod

# Holds the data and the checkpoints. Its storage class must let all nodes write at once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: densedemo
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi

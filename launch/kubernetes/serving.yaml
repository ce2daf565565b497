# Replicas of the model server, which follow /data/models/clicks on the shared volume. First create the token:
#   kubectl create secret generic densedemo-serving --from-literal=token="$(openssl rand -hex 24)"
# For TLS, mount a Secret with a certificate, add --tls_certificate and --tls_key, and give the probes scheme: HTTPS.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: densedemo-serving
spec:
  replicas: 2
  selector:
    matchLabels: &labels {app: densedemo-serving}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 40 # the pause below, and then --drain_seconds
      containers:
        - name: server
          image: densedemo
          args:
            - densedemo
            - serve
            - --model_name=clicks
            - --model_base_path=/data/models/clicks
            - --host=0.0.0.0
            - --token_file=/secret/token
            - --num_batch_threads=2
          env: # the CPUs below; TensorFlow would count the whole node's
            - {name: TF_NUM_INTRAOP_THREADS, value: "4"}
            - {name: TF_NUM_INTEROP_THREADS, value: "4"}
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          startupProbe: # Importing TensorFlow takes a while.
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop: # Requests keep coming until the Service has heard that the pod is going.
              exec: {command: [sleep, "10"]}
          resources: # The pages of external tables that it reads count too, and are dropped first.
            limits: {cpu: "4", memory: 8Gi}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: secret, mountPath: /secret, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: densedemo}
        - name: secret
          secret: {secretName: densedemo-serving}
---
apiVersion: v1
kind: Service
metadata:
  name: densedemo-serving
spec:
  selector: {app: densedemo-serving}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: http, port: 8501, targetPort: http}

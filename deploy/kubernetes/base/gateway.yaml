apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftwire-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  # A gateway is not ready until a target is.
  progressDeadlineSeconds: 3900
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: gateway}
      containers:
        - name: draftwire
          image: draftwire:local
          args:
            - gateway
            - --target-address=draftwire-target:50052
            - --draft-address=draftwire-draft:50053
            - --host=0.0.0.0
            - --grpc-port=50051
            - --port=8000
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # Nodes go on sending connections to a pod for a moment after it has left its Service.
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: draftwire-gateway
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports:
    - {name: grpc, port: 50051}
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: draftwire-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}

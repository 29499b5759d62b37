apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftwire-target
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/component: target}
  template:
    metadata:
      labels: {app.kubernetes.io/component: target}
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: target}
      containers:
        - name: draftwire
          args: [target, $(MODEL), --host, 0.0.0.0, --port, "50052"]
          env:
            - name: DRAFTWIRE_REVISION
              valueFrom:
                configMapKeyRef: {name: draftwire, key: REVISION, optional: true}
            # It outlasts a restart of the container, but not a new pod.
            - {name: DRAFTWIRE_REVISION_FILE, value: /tmp/revision}
          ports:
            - {name: grpc, containerPort: 50052}
          startupProbe:
            grpc: {port: 50052}
          readinessProbe:
            grpc: {port: 50052}
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: draftwire-target
spec:
  # Headless: the name resolves to every ready pod, and the gateways choose among them.
  clusterIP: None
  selector: {app.kubernetes.io/component: target}
  ports:
    - {name: grpc, port: 50052}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: draftwire-target
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: target}

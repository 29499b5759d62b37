apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftwire-draft
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: draft}
  template:
    metadata:
      labels: {app.kubernetes.io/component: draft}
    spec:
      containers:
        - name: draftwire
          args: [draft, $(DRAFT), --target-model, $(MODEL), --host, 0.0.0.0, --port, "50053"]
          env:
            - name: DRAFTWIRE_TARGET_REVISION
              valueFrom:
                configMapKeyRef: {name: draftwire, key: REVISION, optional: true}
          ports:
            - {name: grpc, containerPort: 50053}
          startupProbe:
            grpc: {port: 50053}
          readinessProbe:
            grpc: {port: 50053}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: draftwire-draft
spec:
  # Headless: the name resolves to every ready pod, and the gateways choose among them.
  clusterIP: None
  selector: {app.kubernetes.io/component: draft}
  ports:
    - {name: grpc, port: 50053}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: draftwire-draft
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: draft}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-worker
spec:
  # The old pod goes first, so that an update needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Longer than DNS answers are cached, so that gateways have a new worker before the next one goes.
  minReadySeconds: 40
  progressDeadlineSeconds: 3900
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: draftwire
          image: draftwire-cuda:local
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: draftwire-hub, key: token, optional: true}
          # An hour, since a new pod downloads the weights.
          startupProbe: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 720}
          readinessProbe: {periodSeconds: 10, timeoutSeconds: 5}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}

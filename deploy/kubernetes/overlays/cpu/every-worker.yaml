apiVersion: apps/v1
kind: Deployment
metadata:
  name: every-worker
spec:
  template:
    spec:
      tolerations: null
      containers:
        - name: draftwire
          image: draftwire:local
          env:
            # Without a CPU limit, a worker would start a thread for each of the node's cores.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            limits: {nvidia.com/gpu: null}

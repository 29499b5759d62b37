apiVersion: apps/v1
kind: Deployment
metadata:
  name: draftwire-target
spec:
  template:
    spec:
      containers:
        - name: draftwire
          env:
            - {name: DRAFTWIRE_TENSOR_PARALLEL_SIZE, value: "2"}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 2}
          volumeMounts:
            # NCCL needs more than a container's usual 64 MB.
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}

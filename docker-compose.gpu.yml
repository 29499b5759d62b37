# Gives each worker a GPU: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# TARGET_GPU and DRAFT_GPU choose them. docs/gpu.md shows how to put both on one.
x-build: &build
  args:
    TORCH_INDEX: ""
    PACKAGES: gcc libc6-dev

services:
  target:
    build: *build
    environment:
      # Not auto, so that a missing GPU is an error and not a slow server.
      DRAFTWIRE_DEVICE: cuda
      DRAFTWIRE_GPU_MEMORY_UTILIZATION: ${TARGET_GPU_SHARE:-0.9}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${TARGET_GPU:-0}"]
              capabilities: [gpu]

  draft:
    build: *build
    environment:
      DRAFTWIRE_DEVICE: cuda
      DRAFTWIRE_GPU_MEMORY_UTILIZATION: ${DRAFT_GPU_SHARE:-0.9}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["${DRAFT_GPU:-1}"]
              capabilities: [gpu]

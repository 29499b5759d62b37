# Puts the target on GPU 0 and the drafter on GPU 1:
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
# TARGET_GPU and DRAFT_GPU choose others. docs/gpu.md shows how to put both on one.
x-build: &build
  args:
    TORCH_INDEX: ""
    PACKAGES: gcc libc6-dev

services:
  target:
    # The default name is the CPU image's, so each build would replace or stand in for the other.
    # The workers' names differ too, since parallel builds of one tag can fail.
    image: draftwire-target-cuda
    # A named image would otherwise be looked for in a registry first.
    pull_policy: build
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
    image: draftwire-draft-cuda
    pull_policy: build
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

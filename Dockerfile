# One image for all three services; the command chooses which runs.
FROM python:3.12 AS build

# torch's CPU build is several gigabytes smaller. Empty takes the default build, which has CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PATH=/opt/draftwire/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /src

COPY constraints.txt ./
RUN python -m venv /opt/draftwire \
    && pip install -c constraints.txt ${TORCH_INDEX:+--no-deps --index-url "$TORCH_INDEX"} torch

COPY pyproject.toml setup.py README.md LICENSE ./
COPY draftwire draftwire
COPY engine engine
COPY draft_service draft_service
COPY target_service target_service
COPY gateway gateway
COPY cli cli
RUN pip install -c constraints.txt .

FROM python:3.12-slim

# Triton compiles its launcher at run time, so a GPU image needs a C compiler.
ARG PACKAGES=""
RUN if [ -n "$PACKAGES" ]; then \
      apt-get update && apt-get install -y --no-install-recommends $PACKAGES && rm -r /var/lib/apt/lists; \
    fi
COPY --from=build /opt/draftwire /opt/draftwire
RUN useradd --create-home --uid 10001 draftwire && install -d -o draftwire /models /reports
USER 10001
ENV PATH=/opt/draftwire/bin:$PATH HF_HOME=/models TRITON_CACHE_DIR=/models/triton XDG_CACHE_HOME=/models/cache
# GKE mounts the NVIDIA driver here without running ldconfig, so torch and Triton need the path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENTRYPOINT ["draftwire"]

# From the repository's root:
#   docker build -f k8s/Dockerfile -t REGISTRY/tokenmill:TAG .
# PyPI's torch brings CUDA's libraries, and the node supplies the driver. For a smaller image
# without them, add --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
FROM python:3.11-slim-bookworm

# g++ compiles blocks and Triton's launchers. KubeRay's default probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

# Not in a virtual environment: KubeRay may start a login shell, which resets PATH.
ARG TORCH_INDEX=https://pypi.org/simple
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt --index-url "$TORCH_INDEX" \
    --extra-index-url https://pypi.org/simple torch

COPY pyproject.toml README.md LICENSE /source/
COPY configs /source/configs
COPY k8s/base /source/k8s/base
COPY platform /source/platform
COPY serve /source/serve
COPY jobs /source/jobs
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && grep "rayVersion: $(python -c 'import ray; print(ray.__version__)')$" /source/k8s/base/workloads.yaml

# With that file in its home, Ray's head asks no cloud metadata address where it is.
RUN useradd --create-home --uid 1000 tokenmill \
    && echo '{}' > /home/tokenmill/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=nowhere: \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
WORKDIR /home/tokenmill
CMD ["tokenmill", "--help"]

# docker build -f deploy/docker/agent.Dockerfile -t tunefarm-agent .
# docker run --gpus all -e TUNEFARM_TRACKER -e TUNEFARM_TOKEN tunefarm-agent
#
# The base holds no CUDA runtime, so it asks nothing of the driver, and a V100's will do. NVIDIA's container
# toolkit brings in the host's own libcuda and NVML.
FROM python:3.12-slim-bookworm

# Kernels with several threads link OpenMP, and users' C++ kernels link its standard library.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 libstdc++6 \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt --requirement /source/deploy/agent-requirements.txt \
    && pip install --no-cache-dir --no-deps /source \
    && useradd --uid 10001 --create-home tunefarm

USER 10001
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["tunefarm"]
CMD ["agent", "--log-format", "json"]

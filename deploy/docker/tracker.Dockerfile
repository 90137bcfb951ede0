# docker build -f deploy/docker/tracker.Dockerfile -t tunefarm-tracker .
FROM python:3.12-slim-bookworm

# The tracker compiles for every agent: gcc and g++ for CPUs, and NVRTC, from the extra `cuda`, for GPUs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[cuda,postgres]' \
    && useradd --uid 10001 --create-home tunefarm \
    && install -d -o tunefarm -m 700 /state

USER 10001
ENV TUNEFARM_HOME=/state
VOLUME /state
EXPOSE 7470 7471
ENTRYPOINT ["tunefarm"]
CMD ["tracker", "--listen", "0.0.0.0:7470", "--http", "0.0.0.0:7471", "--tls", "--log-format", "json"]

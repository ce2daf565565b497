# From the repository's root:
#   docker build -f launch/Dockerfile -t densedemo .
#   docker build -f launch/Dockerfile -t densedemo:cuda --build-arg FLAVOUR=cuda .
ARG FLAVOUR=cpu

FROM python:3.11-slim-bookworm AS cpu
ENV EXTRAS=mpi HOROVOD_GPU=none

FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS cuda
ENV EXTRAS=mpi,cuda,cupy HOROVOD_GPU=nccl
RUN apt-get update && apt-get install -y --no-install-recommends python3-dev python3-venv

FROM ${FLAVOUR}
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        cmake g++ libopenmpi-dev make openmpi-bin openssh-client procps tini \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH DENSEDEMO_CACHE=/opt/cache
WORKDIR /opt/densedemo
COPY pyproject.toml constraints.txt README.md ./
COPY densedemo densedemo
COPY launch launch
RUN python3 -m venv /opt/venv \
    && pip install --no-cache-dir -c constraints.txt ".[$EXTRAS]" \
    && densedemo install-horovod --gpu "$HOROVOD_GPU" \
    && densedemo build-kernels --any_cpu
WORKDIR /data
# tini passes SIGTERM on, and lets a frozen worker be killed, which a container's first process cannot be.
ENTRYPOINT ["tini", "--"]
CMD ["densedemo", "doctor"]

# From the repository's root:
#   docker build -f launch/Dockerfile -t densedemo .
#   docker build -f launch/Dockerfile -t densedemo:cuda --build-arg FLAVOUR=cuda .
ARG FLAVOUR=cpu

# No variable here may start with HOROVOD_: Horovod reads those, in its build and in every job.
FROM python:3.11-slim-bookworm AS cpu
ENV EXTRAS=mpi,serve GPU_COLLECTIVES=none KERNEL_FLAGS=--any_cpu

# The image has two compilers: this CUDA 12, for Horovod and for hosts with an old driver or GPU, and
# the cuda extra's CUDA 13. A job takes the kernels of the newest that its driver runs.
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS cuda
ENV EXTRAS=mpi,cuda,cupy,serve GPU_COLLECTIVES=nccl KERNEL_FLAGS="--any_cpu --cuda"
# Any driver for CUDA 12 will do. The base image would refuse many below 570, and lay its own driver
# library over the host's, which works only on data-centre GPUs.
ENV NVIDIA_REQUIRE_CUDA="cuda>=12.0"
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        python3-dev python3-venv \
    && rm -rf /usr/local/cuda/compat

FROM ${FLAVOUR}
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        cmake g++ libopenmpi-dev make openmpi-bin openssh-client procps tini \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH DENSEDEMO_CACHE=/opt/cache
WORKDIR /opt/densedemo
COPY pyproject.toml constraints.txt README.md ./
COPY densedemo densedemo
COPY launch launch
RUN python3 -m venv /opt/venv \
    && export PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT="$PWD/constraints.txt" \
    && pip install ".[$EXTRAS]" \
    && densedemo install-horovod --gpu "$GPU_COLLECTIVES" \
    && densedemo build-kernels $KERNEL_FLAGS
WORKDIR /data
# tini passes SIGTERM on, and lets a frozen worker be killed, which a container's first process cannot be.
ENTRYPOINT ["tini", "--"]
CMD ["densedemo", "doctor"]

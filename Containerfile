# An image that serves with one wheel. Build it on the wheel's CPU; docs/publishing.md has the rest.
#
#   podman build -f Containerfile --build-arg WHEEL=dist/spark -t vllm-spark .

ARG BASE=docker.io/library/ubuntu:24.04

FROM ${BASE} AS base
# Triton and FlashInfer compile as the server starts, so GCC and Python.h stay in the image. `install` brings nvcc.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM base AS install
COPY pyproject.toml README.md LICENSE /build/kiln/
COPY src /build/kiln/src/
COPY profiles /build/kiln/profiles/
COPY patches /build/kiln/patches/
COPY scripts /build/kiln/scripts/
RUN python3 -m venv /opt/kiln && /opt/kiln/bin/pip install /build/kiln
# A folder, since podman fails on a list of patterns if one of them matches nothing.
ARG WHEEL=dist
ARG INSTALL_OPTIONS=
COPY ${WHEEL} /build/wheel/
RUN cd /build/wheel/ && set -- \
    && for wheel in *.whl */vllm-*.whl matrix/*/vllm-*.whl; do if [ -f "$wheel" ]; then set -- "$@" "$wheel"; fi; done \
    && if [ $# -ne 1 ]; then printf '%s\n' "WHEEL matches $# wheels. Name one with --build-arg WHEEL=PATH." "$@" >&2; exit 2; fi \
    && /opt/kiln/bin/vllm-kiln install "$PWD/$1" --venv /opt/vllm --cache-dir /build/cache ${INSTALL_OPTIONS}

FROM base
# On Jetson, the GPU's devices belong to the video group.
RUN useradd --uid 10001 --create-home --groups video vllm && install -d -o vllm -g vllm /home/vllm/.cache
COPY --from=install /opt/ /opt/
USER 10001
WORKDIR /home/vllm
# Models and run-time kernels all go under .cache, so one volume keeps them.
ENV HOME=/home/vllm \
    TRITON_CACHE_DIR=/home/vllm/.cache/triton \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
# `env` runs at each start, since a safe MAX_JOBS depends on the machine that serves.
ENTRYPOINT ["/bin/sh", "-ec", "settings=$(/opt/kiln/bin/vllm-kiln env --venv /opt/vllm ${MAX_JOBS:+--jobs \"$MAX_JOBS\"}); eval \"$settings\"; exec \"$@\"", "entrypoint"]
CMD ["vllm", "--help"]

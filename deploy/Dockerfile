# From the repository's root: docker build -f deploy/Dockerfile -t ucm-vllm .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0

# On the same image, so that the wheel suits its glibc, libcrypto and SQLite.
FROM ${VLLM_IMAGE} AS build
RUN apt-get update && \
    apt-get install -y --no-install-recommends build-essential libssl-dev libsqlite3-dev \
        libcurl4-openssl-dev libhiredis-dev
COPY . /source
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source

FROM ${VLLM_IMAGE}
RUN apt-get update && \
    apt-get install -y --no-install-recommends ca-certificates libcurl4 libsqlite3-0 && \
    rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir /wheels/*.whl vllm-router==0.1.17

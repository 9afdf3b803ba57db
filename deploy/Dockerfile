# From the repository's root: docker build -f deploy/Dockerfile -t ucm-vllm .
FROM vllm/vllm-openai:v0.32.0
RUN apt-get update && \
    apt-get install -y --no-install-recommends build-essential libssl-dev libcurl4-openssl-dev && \
    rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source,rw python3 -m pip install --no-cache-dir /source vllm-router==0.1.17

# From the repository's root:
#   docker build -f deploy/Dockerfile --build-arg FLAVOR=cpu  -t layertap:0.1.0-cpu .
#   docker build -f deploy/Dockerfile --build-arg FLAVOR=cuda -t layertap:0.1.0-cuda .
ARG FLAVOR=cpu

FROM python:3.14-slim-trixie AS cpu
ENV UV_TORCH_BACKEND=cpu

# PyTorch's default wheels bring CUDA with them. torch.compile needs a compiler when it runs.
FROM python:3.14-slim-trixie AS cuda
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${FLAVOR}
# helm/values.yaml names the same version.
ARG RAY_VERSION=2.61.0
ARG UV_PYTHON=/usr/local/bin/python
ENV UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 PYTHONUNBUFFERED=1 RAY_USAGE_STATS_ENABLED=0 HF_HOME=/models/huggingface

WORKDIR /src
COPY pyproject.toml ./
RUN pip install --no-cache-dir uv && uv pip install --requirements pyproject.toml "ray==$RAY_VERSION"
COPY . ./
RUN uv pip install --no-deps . && uv pip check

# Ray probes the clouds' metadata services unless its HOME has this file.
RUN useradd --create-home --uid 1000 layertap && install -d -o layertap /models \
    && echo '{}' > /home/layertap/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/layertap
EXPOSE 8000
ENTRYPOINT ["layertap"]
CMD ["--help"]

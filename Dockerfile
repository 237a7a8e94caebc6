# Two images: the default one on AMD's image of ROCm's PyTorch, and `--target cpu`, which has neither.
# docs/operations.md gives the flags that let a container reach a GPU.
# Choose the tag that your jobs run on: a baseline is only as true as its PyTorch and MIOpen.
ARG PYTORCH_IMAGE=rocm/pytorch:latest

# Ubuntu drops old package versions from its archive, so pinning them would break the build.
# hadolint global ignore=DL3008

FROM ubuntu:24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv g++ && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN python3 -m venv /opt/hipfind && /opt/hipfind/bin/pip install --no-cache-dir "/source[predict]"

# It runs kernels on the cpu, or serves a fleet of workers. LightGBM needs libgomp1, and a backup needs pg_dump.
FROM ubuntu:24.04 AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends python3 libgomp1 postgresql-client g++ \
    && rm -rf /var/lib/apt/lists/* && useradd --no-log-init --uid 10001 --home-dir /data --create-home hipfind
COPY --from=build /opt/hipfind /opt/hipfind
ENV PATH=/opt/hipfind/bin:$PATH HIPFIND_HOST=0.0.0.0
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8642
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8642/healthz', timeout=5)"]
ENTRYPOINT ["hipfind"]
CMD ["serve"]

# hipfind goes into PyTorch's own environment, so that both use one copy of ROCm.
FROM ${PYTORCH_IMAGE} AS rocm
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 postgresql-client g++ \
    && rm -rf /var/lib/apt/lists/* && useradd --no-log-init --uid 10001 --home-dir /data --create-home hipfind
COPY . /source
RUN python -m pip install --no-cache-dir "/source[predict]" && rm -r /source \
    && python -c "import torch; assert torch.version.hip, 'PYTORCH_IMAGE must have the PyTorch for ROCm'"
ENV HIPFIND_HOST=0.0.0.0 HIPFIND_DEVICE=hip:0
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8642
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8642/healthz', timeout=5)"]
ENTRYPOINT ["hipfind"]
CMD ["serve"]

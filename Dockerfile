# docker build --target cpu --tag sightserve:cpu .
# docker build --target cuda --tag sightserve:cuda .
# --build-arg EXTRAS=ray adds the ray extra. See docs/deploying.md.

# The locks are for this Python. CUDA's libraries come in torch's wheels, so both targets start here.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS builder
ENV PATH=/opt/sightserve/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/sightserve
WORKDIR /source
COPY deploy/locks locks

FROM builder AS cpu-packages
ARG EXTRAS=""
ARG TORCH_WHEELS=https://download.pytorch.org/whl/cpu/torch/
RUN pip install --require-hashes --find-links "$TORCH_WHEELS" --requirement "locks/cpu${EXTRAS:+-$EXTRAS}.txt"

FROM builder AS cuda-packages
ARG EXTRAS=""
RUN pip install --require-hashes --requirement "locks/cuda${EXTRAS:+-$EXTRAS}.txt"

# Apart from the packages, so that a change of code leaves their large layer as it is.
FROM builder AS application
RUN grep '^setuptools==' locks/cpu.txt > build.txt && pip install --require-hashes --requirement build.txt
COPY pyproject.toml README.md LICENSE ./
COPY configs configs
COPY engines engines
COPY server server
# The playground links to these.
COPY docs/examples docs/examples
RUN pip install --no-deps --no-build-isolation --prefix /application .

FROM ${BASE} AS runtime
# A process 1 ignores SIGTERM until it has a handler, and inherits orphans: tini sees to both.
# Without libgomp1, Numba silently takes a thread pool of its own in place of torch's.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 tini wget \
    && rm -rf /var/lib/apt/lists/*
# A login shell, such as KubeRay starts, resets PATH.
RUN useradd --uid 10001 --user-group --home-dir /data --no-create-home sightserve \
    && install --directory --owner sightserve --group sightserve /data /models \
    && echo "PATH=/opt/sightserve/bin:\$PATH" > /etc/profile.d/sightserve.sh
ENV PATH=/opt/sightserve/bin:$PATH \
    HOME=/data \
    HF_HOME=/models \
    SIGHTSERVE_DATA_DIR=/data \
    SIGHTSERVE_HOST=0.0.0.0 \
    SIGHTSERVE_PORT=8000
WORKDIR /data
VOLUME ["/data", "/models"]
EXPOSE 8000
# The port opens only once the model is loaded, and a first start downloads and checks it.
HEALTHCHECK --start-period=30m --interval=10s --timeout=5s \
    CMD ["sh", "-c", "wget -q --no-proxy --tries=1 -O /dev/null http://127.0.0.1:$SIGHTSERVE_PORT/health || exit 1"]
ENTRYPOINT ["tini", "--", "sightserve"]
CMD ["serve"]

FROM runtime AS cuda
# Triton compiles its launchers when they are first used. The base image has Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver there, without telling the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=cuda-packages /opt/sightserve /opt/sightserve
COPY --from=application /application /opt/sightserve
USER 10001:10001

# Last, so that it is the default.
FROM runtime AS cpu
COPY --from=cpu-packages /opt/sightserve /opt/sightserve
COPY --from=application /application /opt/sightserve
USER 10001:10001

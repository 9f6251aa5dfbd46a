# docker build --tag foveal .                   for NVIDIA GPUs
# docker build --tag foveal:cpu --target cpu .  for CPUs, without CUDA
#
# docs/deploy.md says how to run them.

FROM python:3.11-slim-bookworm AS system
# tini passes signals on, and reaps the processes that a dead replica leaves. The fonts stand in
# for those that a PDF does not embed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini fonts-liberation fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --create-home foveal
ENV PATH=/opt/foveal/bin:$PATH PYTHONUNBUFFERED=1
# Models and compiled GPU kernels are cached here, so one volume keeps both.
ENV HOME=/home/foveal
WORKDIR /home/foveal
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", \
    "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "foveal", "serve", "--host", "0.0.0.0"]

FROM system AS compiler
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The C kernels are compiled for each instruction set, and one is chosen at start-up. So the image
# runs on other processors than the one that built it, as long as nobody adds -march to CFLAGS.
FROM compiler AS source
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
RUN pip install --no-cache-dir uv
RUN uv venv /opt/foveal
COPY . /source

# An install succeeds even if the kernels fail to compile, so each stage imports them.
FROM source AS install-cpu
RUN uv pip install --python /opt/foveal --torch-backend cpu "/source[grpc,tracing]"
RUN python -c "import engine._ops.cpu._kernels"

FROM source AS install-gpu
RUN uv pip install --python /opt/foveal "/source[grpc,gpu,tracing]"
RUN python -c "import engine._ops.cpu._kernels"

FROM system AS cpu
COPY --from=install-cpu /opt/foveal /opt/foveal
USER 10001:10001

# Triton compiles a launcher for each kernel at start-up, so this image keeps the compiler.
# torch brings the CUDA libraries, and the container runtime mounts the driver.
FROM compiler AS gpu
COPY --from=install-gpu /opt/foveal /opt/foveal
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

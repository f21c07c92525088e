# Any glibc image whose python3 is 3.10 or newer and has venv. The NVIDIA runtime brings NVML.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
COPY . /src
RUN python3 -m venv /opt/gpumemd \
 && /opt/gpumemd/bin/pip install --no-cache-dir /src \
 && /opt/gpumemd/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/gpumemd /opt/gpumemd
COPY deploy/docker/healthcheck.py /opt/gpumemd/healthcheck.py

# The daemon shares directories and PIDs with the host, so its ID is one that hosts do not hand out.
RUN install -d -o 60978 -g 60978 -m 755 /run/gpumemd \
 && install -d -o 60978 -g 60978 -m 700 /var/lib/gpumemd
USER 60978:60978

# NVIDIA_VISIBLE_DEVICES is left unset, or a sidecar would be given every GPU of its node.
ENV PATH=/opt/gpumemd/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=utility \
    GPUMEMD_LISTEN=:9478 \
    GPUMEMD_STATE_DIR=/var/lib/gpumemd
EXPOSE 9478
HEALTHCHECK --start-period=20s CMD ["python3", "/opt/gpumemd/healthcheck.py"]
ENTRYPOINT ["gpumemd"]
CMD ["serve"]

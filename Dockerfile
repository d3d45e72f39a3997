# Any image with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /source
# The dependencies come first, so that a change to the source reuses their layer.
COPY requirements/runtime.txt ./
RUN python -m venv /opt/advantaged \
    && /opt/advantaged/bin/pip install --no-cache-dir -r runtime.txt
COPY . .
RUN /opt/advantaged/bin/pip install --no-cache-dir --no-deps . \
    && /opt/advantaged/bin/pip uninstall --yes pip setuptools

FROM ${BASE_IMAGE}
COPY --from=build /opt/advantaged /opt/advantaged
# BLAS would start a thread per core of the host, whatever the container's quota.
ENV PATH=/opt/advantaged/bin:${PATH} \
    ADVANTAGED_HOST=0.0.0.0 \
    OPENBLAS_NUM_THREADS=1
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 50051 9464
# With no target this asks /healthz, which needs no certificate or token.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15s CMD ["advantaged", "health"]
ENTRYPOINT ["advantaged"]
CMD ["serve"]

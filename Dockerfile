ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS install
# Optional engines, and other extras, such as "sklearn,grpc,otel".
ARG EXTRAS=""
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY runtime runtime
COPY service service
RUN python -m venv /opt/modelpool \
    && /opt/modelpool/bin/pip uninstall --quiet --yes setuptools \
    && /opt/modelpool/bin/pip install --quiet --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"
COPY service/image/entrypoint /opt/modelpool/bin/

FROM install AS install-cpu
RUN /opt/modelpool/bin/pip uninstall --quiet --yes pip

FROM install AS install-gpu
ARG GPU_EXTRAS=cuda,cudnn
COPY scripts/use-gpu ./
RUN ./use-gpu /opt/modelpool/bin/python "$GPU_EXTRAS" && /opt/modelpool/bin/pip uninstall --quiet --yes pip

FROM ${BASE_IMAGE} AS common
ARG EXTRAS=""
# ONNX Runtime's text operators ask for en_US.UTF-8 by name, but use only its letter cases, which C.utf8 shares.
# LightGBM's and Paddle's wheels expect the system to have OpenMP.
RUN (test -e /usr/lib/locale/en_US.utf8 || ln -s C.utf8 /usr/lib/locale/en_US.utf8) \
    && install -d -m 1777 /cache \
    && if [ -n "$EXTRAS" ]; then \
        apt-get update -qq && apt-get install -qq --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists/*; \
    fi
# All that the server writes goes to /cache, so that the root can be read-only.
ENV PATH=/opt/modelpool/bin:$PATH \
    HOME=/cache \
    TMPDIR=/cache \
    USER=modelpool \
    MODELPOOL_CACHE_DIR=/cache \
    MODELPOOL_HOST=0.0.0.0
VOLUME /cache
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=5m CMD ["entrypoint", "health"]
ENTRYPOINT ["entrypoint"]
CMD ["serve"]

FROM common AS gpu
COPY --from=install-gpu /opt/modelpool /opt/modelpool
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility MODELPOOL_PROVIDERS=cuda

FROM common AS cpu
COPY --from=install-cpu /opt/modelpool /opt/modelpool

# SageMaker unpacks a model with its archive's modes, which often let only root read it.
FROM cpu AS sagemaker
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
USER 0:0

FROM cpu

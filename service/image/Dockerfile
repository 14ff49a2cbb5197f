# Written by `modelpool pack`. Build it with: docker build -t NAME .
ARG BASE_IMAGE=python:@PYTHON@-slim-bookworm
FROM ${BASE_IMAGE}

# ONNX Runtime's text operators ask for en_US.UTF-8 by name. LightGBM's and Paddle's wheels expect OpenMP.
RUN (test -e /usr/lib/locale/en_US.utf8 || ln -s C.utf8 /usr/lib/locale/en_US.utf8) \
    && install -d -m 1777 /cache \
    && apt-get update -qq && apt-get install -qq --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists/*

# For a private index: docker build --secret id=netrc,src=$HOME/.netrc .
COPY server /opt/source
RUN --mount=type=secret,id=netrc,target=/root/.netrc \
    python -m venv /opt/modelpool && cd /opt/source \
    && /opt/modelpool/bin/pip install --quiet --no-cache-dir --disable-pip-version-check --requirement requirements.txt \
    && install -m 755 service/image/entrypoint /opt/modelpool/bin/

ENV PATH=/opt/modelpool/bin:$PATH \
    UV_PYTHON_INSTALL_DIR=/opt/python \
    MODELPOOL_DEFAULT_SOURCE=/opt/models \
    MODELPOOL_ENVIRONMENTS_DIR=/opt/environments \
    MODELPOOL_TRUST_MODELS=@TRUST@
COPY environments /opt/environments
COPY models /opt/models
RUN --mount=type=secret,id=netrc,target=/root/.netrc \
    for version in @PYTHONS@; do uv python find --system $version || uv python install $version || exit; done \
    && modelpool install /opt/models && chmod -R a+rX /opt/environments && rm -rf /root/.cache

# All that the server writes goes to /cache, so that the root can be read-only.
ENV HOME=/cache \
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

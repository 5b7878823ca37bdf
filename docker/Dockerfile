# From the repository's root: docker build -f docker/Dockerfile -t streamrank .
FROM python:3.12-slim AS base
ENV PATH=/opt/streamrank/bin:$PATH \
    NUMBA_CACHE_DIR=/tmp/kernels

FROM base AS build
COPY pyproject.toml README.md hatch_build.py /source/
COPY streamrank /source/streamrank
RUN python -m venv /opt/streamrank \
    && /opt/streamrank/bin/pip install --no-cache-dir "/source[avro,protobuf]" \
    && /opt/streamrank/bin/pip uninstall --yes pip \
    && test -d /opt/streamrank/lib/python3.12/site-packages/streamrank/precompiled

FROM base
# Commands that still have the prefix with-kernels run unchanged.
RUN useradd --uid 10001 --user-group --no-create-home streamrank \
    && install -d -o streamrank -g streamrank /var/lib/streamrank \
    && ln -s /usr/bin/env /usr/local/bin/with-kernels
COPY --from=build /opt/streamrank /opt/streamrank
# On a non-loopback address, all but health checks and metrics require STREAMRANK_HTTP_TOKEN.
ENV STREAMRANK_STATE_DIR=/var/lib/streamrank \
    STREAMRANK_HTTP=0.0.0.0:9464 \
    STREAMRANK_LOG_FORMAT=json
USER 10001
WORKDIR /var/lib/streamrank
VOLUME /var/lib/streamrank
EXPOSE 9464
ENTRYPOINT ["streamrank"]
CMD ["run"]

# Any Debian 12 or later will do as the base.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE} AS python
# Debian drops a package's old version with every security update, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md LICENSE /source/
COPY config /source/config
COPY deploy /source/deploy
COPY daemon /source/daemon
RUN python3 -m venv /opt/condormeter && /opt/condormeter/bin/pip install --no-cache-dir '/source[notify,parquet]'

FROM python
COPY --from=build /opt/condormeter /opt/condormeter
RUN useradd --uid 10001 --home-dir /var/lib/condormeter --no-create-home condormeter \
    && install --directory --owner condormeter --group condormeter /var/lib/condormeter
ENV PATH=/opt/condormeter/bin:$PATH \
    CONDORMETER_STATE_DIR=/var/lib/condormeter \
    CONDORMETER_HEALTH_PORT=9810
USER 10001
VOLUME /var/lib/condormeter
HEALTHCHECK --interval=60s --timeout=20s CMD ["python3", "-c", \
    "import os, urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:%s/healthz' % os.environ['CONDORMETER_HEALTH_PORT'])"]
ENTRYPOINT ["condormeter"]
CMD ["run"]

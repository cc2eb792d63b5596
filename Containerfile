# Bedplate with the cpu device and the server. See docs/deployment.md.

# Any Debian or Ubuntu whose python3 is 3.11 or newer.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && rm -rf /var/lib/apt/lists/*

FROM runtime AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/bedplate
ENV PATH=/opt/bedplate/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# What changes least comes first, so that a change to the Python code reuses these layers.
ARG TORCH=cpu
ARG TORCH_INDEX_URL=
COPY constraints.txt ./
COPY scripts/install_torch.py scripts/
RUN python scripts/install_torch.py --build "$TORCH" --index-url "$TORCH_INDEX_URL"
COPY plugins/cpu plugins/cpu
RUN pip wheel --no-deps --wheel-dir /wheels ./plugins/cpu

COPY core core
COPY plugins plugins
RUN pip install --constraint constraints.txt /wheels/*.whl \
    ./core ./plugins/formats ./plugins/server ./plugins/transformers

FROM runtime
RUN useradd --uid 10001 --user-group --create-home bedplate \
    && install --directory --owner bedplate --group bedplate /cache
COPY --from=build /opt/bedplate /opt/bedplate
ENV PATH=/opt/bedplate/bin:$PATH HF_HOME=/cache
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/bedplate
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["bedplate"]
CMD ["--help"]

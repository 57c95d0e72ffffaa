# An edge for a Raspberry Pi 4 or 5. It holds no key: mount the node's folder at /var/lib/splitaudit.
FROM python:3.11-slim

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
COPY deploy/*-requirements.txt /source/deploy/
COPY deploy/raspberry-pi/requirements.txt /source/deploy/raspberry-pi/
# For an edge with no torch, build with --build-arg REQUIREMENTS=onnx-requirements.txt.
ARG REQUIREMENTS=raspberry-pi/requirements.txt
RUN python3 -m pip install --requirement /source/deploy/$REQUIREMENTS

COPY pyproject.toml README.md LICENSE /source/
COPY common /source/common
COPY coordinator /source/coordinator
COPY edge_client /source/edge_client
COPY server /source/server
RUN python3 -m pip install --no-deps /source && rm -r /source

RUN useradd --uid 10001 --home-dir /var/lib/splitaudit splitaudit \
    && install -d -m 700 -o splitaudit /var/lib/splitaudit
USER splitaudit
WORKDIR /var/lib/splitaudit
HEALTHCHECK --timeout=20s --start-period=300s CMD ["splitaudit", "health", "--config", "node.toml"]
ENTRYPOINT ["splitaudit"]
CMD ["edge", "--config", "node.toml"]

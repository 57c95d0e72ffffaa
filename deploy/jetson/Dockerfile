# An edge for a Jetson Orin. It holds no key: mount the node's folder at /var/lib/splitaudit.
# BASE_IMAGE is an image with NVIDIA's torch. It has no default, since it must match the device's JetPack.
ARG BASE_IMAGE
FROM $BASE_IMAGE

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
# NVIDIA's images point pip at an index that no longer answers. With none set, pip uses its own default.
ARG INDEX_URL=
ENV PIP_INDEX_URL=$INDEX_URL PIP_EXTRA_INDEX_URL= PIP_TRUSTED_HOST=
# They also pin every package that they hold, some of them below the releases that an edge needs.
ENV PIP_CONSTRAINT=/dev/null
RUN for scope in global user site; do for key in index-url extra-index-url; do \
    python3 -m pip config --$scope unset global.$key >/dev/null 2>&1 || true; done; done
COPY deploy/*-requirements.txt deploy/jetson/check_torch.py /source/deploy/
RUN python3 /source/deploy/check_torch.py
# Unless NumPy is pinned, pip upgrades it to suit the newest SciPy, and NVIDIA's torch can no longer use it.
RUN python3 -m pip install --requirement /source/deploy/edge-requirements.txt \
    "numpy==$(python3 -c 'import numpy; print(numpy.__version__)')"

COPY pyproject.toml README.md LICENSE /source/
COPY common /source/common
COPY coordinator /source/coordinator
COPY edge_client /source/edge_client
COPY server /source/server
RUN python3 -m pip install --no-deps /source && rm -r /source

RUN useradd --uid 10001 --groups video --home-dir /var/lib/splitaudit splitaudit \
    && install -d -m 700 -o splitaudit /var/lib/splitaudit
USER splitaudit
WORKDIR /var/lib/splitaudit
HEALTHCHECK --timeout=20s --start-period=300s CMD ["splitaudit", "health", "--config", "node.toml"]
ENTRYPOINT ["splitaudit"]
CMD ["edge", "--config", "node.toml"]

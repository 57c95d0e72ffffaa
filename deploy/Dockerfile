# One image for every role. It holds no key: `provision` writes those into volumes.
FROM python:3.11-slim

# Where torch comes from. The default has CPU builds; name a CUDA index to compute on a GPU.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
RUN pip install --index-url "$TORCH_INDEX_URL" torch torchvision

COPY pyproject.toml README.md LICENSE /source/
COPY common /source/common
COPY coordinator /source/coordinator
COPY edge_client /source/edge_client
COPY server /source/server
RUN pip install "/source[hf,timm]" && rm -r /source

COPY deploy/compose /etc/splitaudit
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 10001 splitaudit \
    && install -d -o splitaudit /site/coordinator /site/server /site/edge-1 /site/edge-2 /site/edge-3
USER 10001
WORKDIR /home/splitaudit
CMD ["splitaudit", "--help"]

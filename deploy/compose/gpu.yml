# Gives the server a GPU. TORCH_INDEX_URL must name an index of CUDA builds. See docs/operating.md.
services:
  server:
    command: [splitaudit, server, --config, /site/server/node.toml, --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

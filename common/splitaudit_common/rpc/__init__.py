"""gRPC: channels, servers and the tensor codec."""

import os

# gRPC's own resolver knows no `.local` names. The system's does.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

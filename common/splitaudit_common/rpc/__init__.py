"""How nodes talk to each other over gRPC: channels, servers, and the encoding of documents and tensors."""

import os

# gRPC's own resolver knows no `.local` names. The system's does.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

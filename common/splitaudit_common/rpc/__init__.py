"""Lets nodes talk over gRPC, with channels, servers, and the encoding of documents and tensors."""

import os

# The system's resolver knows `.local` names, which gRPC's own does not.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")

"""gRPC: channels, servers and the tensor codec."""

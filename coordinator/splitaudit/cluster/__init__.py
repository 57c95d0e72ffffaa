"""Connections, leases, jobs and retries: the only part of the coordinator that knows gRPC."""

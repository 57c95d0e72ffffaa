"""The coordinator as a long-running service: its HTTP API, its pages and its background work."""

"""What the service does, apart from HTTP: it takes requests in, keeps its schedule, and sends webhooks."""

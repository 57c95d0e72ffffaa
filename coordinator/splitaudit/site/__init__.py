"""Working with running nodes."""

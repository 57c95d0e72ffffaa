"""Loading, cutting, running and recalibrating models."""

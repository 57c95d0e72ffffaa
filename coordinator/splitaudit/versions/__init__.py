"""Finds, registers and activates the versions of a site's model."""

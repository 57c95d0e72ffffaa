"""Handles the certificates, roles and signatures by which the members of a site know each other."""

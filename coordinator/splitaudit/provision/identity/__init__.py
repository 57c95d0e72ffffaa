"""This package changes who belongs to a site: it adds nodes, renews certificates and revokes nodes."""

"""Takes backups of a site, and restores a site from one."""

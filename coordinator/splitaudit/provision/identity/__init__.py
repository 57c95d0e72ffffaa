"""Who belongs to a site, over time: joining, renewing and revoking."""

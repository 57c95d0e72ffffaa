"""States, versions, their store and their provenance."""

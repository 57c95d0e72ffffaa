"""Scripts over workflows: whole runs, from data to a result."""

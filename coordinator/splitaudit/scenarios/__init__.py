"""Each module here chains workflows into a whole run, from data to a result."""

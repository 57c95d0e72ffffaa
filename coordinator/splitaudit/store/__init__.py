"""The coordinator keeps all that it must remember in one SQLite database, beside site.toml.

Only keys, receipts and signed records are files of their own.
"""

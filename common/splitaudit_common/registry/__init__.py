"""The registry is a site's list of versions, erasure requests, backups and exports.

The primary server owns it, and changes it only by the named transitions of `transitions.py`. Each coordinator
keeps a copy, which it brings up to date by asking for the entries that have changed.
"""

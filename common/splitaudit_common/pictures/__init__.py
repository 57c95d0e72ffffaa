"""Reads pictures, and recognises one picture in another form."""

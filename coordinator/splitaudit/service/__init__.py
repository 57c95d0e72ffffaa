"""The coordinator over HTTP: an API for programs, and pages for people. It parses, calls and renders."""

"""Exits with a message unless a recent enough torch is installed. It imports none: a build has no driver."""

import re
import sys
from importlib import metadata

try:
    release = metadata.version("torch")
except metadata.PackageNotFoundError:
    sys.exit("there is no torch. Install NVIDIA's, or choose a base image that has it.")
if tuple(map(int, re.findall(r"\d+", release)[:3])) < (2, 4, 1):
    sys.exit(f"torch {release} is older than 2.4.1. Install JetPack 6.1 or later, and NVIDIA's torch for it.")

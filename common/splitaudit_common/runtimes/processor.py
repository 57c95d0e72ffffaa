"""Names the processor, on which the last bits of a computation depend."""

import functools
import hashlib
import os
import re
from pathlib import Path

_NAMES_THE_PROCESSOR = re.compile(r"^(?:model name|cpu family|model|CPU implementer|CPU part)\s*:.*", re.M)
_CHOOSES_KERNELS = re.compile(
    "(ONEDNN|DNNL)_(MAX_CPU_ISA|CPU_ISA_HINTS|DEFAULT_FPMATH_MODE)|MKL_(CBWR|ENABLE_INSTRUCTIONS)|OPENBLAS_CORETYPE"
)


@functools.cache
def processor_digest() -> str:
    """Returns a digest of the processor's model, and of the settings by which libraries choose kernels.

    MKL and oneDNN choose theirs by the model, whatever instructions torch reports.
    """
    facts = set(_NAMES_THE_PROCESSOR.findall(Path("/proc/cpuinfo").read_text()))
    facts |= {f"{name}={value}" for name, value in os.environ.items() if _CHOOSES_KERNELS.fullmatch(name)}
    return hashlib.sha256(ascii(sorted(facts)).encode()).hexdigest()[:8]

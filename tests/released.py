"""Opens the archives in fixtures/released. Commit 423a686 signed FILES: see make_records.py there."""

import json
import tarfile

from cryptography import x509

from splitaudit.reports.checking import check_content
from support import FIXTURES


def unpacked(name):
    with tarfile.open(FIXTURES / "released" / name) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


FILES = unpacked("records.tar.xz")
EXPECTED = json.loads(FILES["expected.json"])
CA = x509.load_pem_x509_certificate(FILES["ca.pem"])


def checked(name):
    return check_content(FILES[f"{name}.json"], CA)


def write_out(name, folder):
    """The arguments of `splitaudit check` for one of them."""
    for file in (f"{name}.json", "ca.pem"):
        (folder / file).write_bytes(FILES[file])
    return folder / f"{name}.json", "--trust", folder / "ca.pem"


def nudged(value, direction):
    """Moves a threshold by 2%, or a count by one."""
    return value + direction if isinstance(value, int) else value * (1 + 0.02 * direction)

"""Records and receipts that commit 423a686 signed: see fixtures/released/make_records.py."""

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

"""Records and receipts that commit 423a686 signed must check as they did then.

They lie on each side of every threshold and of every rule: see fixtures/released/make_records.py.
"""

import json
import tarfile

import pytest

import splitaudit
from support import FIXTURES

with tarfile.open(FIXTURES / "released" / "records.tar.xz") as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}
EXPECTED = json.loads(FILES["expected.json"])


def rounded(value):
    """Python releases round a sum differently."""
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 10))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_it_checks_as_it_did_when_released(name, folder):
    checked, expected = splitaudit.check(folder / f"{name}.json", folder / "ca.pem"), EXPECTED[name]
    assert (checked.intact, checked.verdict) == (expected["intact"], expected["verdict"]), checked.problem
    if not checked.intact:
        assert expected["problem"] in checked.problem
    elif checked.report:
        assert rounded(checked.report.model_dump(mode="json")["by_edge"]) == rounded(expected["by_edge"])
        assert checked.report.exit_code == expected["exit_code"]
    else:
        assert {edge: each.verdict for edge, each in checked.erasure.verdicts.items()} == expected["by_edge"]

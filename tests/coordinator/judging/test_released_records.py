"""The released records lie on each side of every threshold and check, and must keep their verdicts."""

import functools
import json
from dataclasses import replace

import pytest

from released import EXPECTED, checked, nudged
from splitaudit.judging import evidence
from splitaudit.judging.rules.v1 import class_checks, group_checks, receipt, thresholds
from splitaudit.judging.rules.v1.repairs import REPAIRS
from support import long, slow


def rounded(value):
    """Python releases round a sum differently."""
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 10))


@pytest.mark.parametrize("name", EXPECTED)
def test_it_checks_as_it_did_when_released(name):
    found, expected = checked(name), EXPECTED[name]
    assert (found.intact, found.verdict) == (expected["intact"], expected["verdict"]), found.problem
    if not found.intact:
        assert expected["problem"] in found.problem
    elif found.report:
        assert rounded(found.report.model_dump(mode="json")["by_edge"]) == rounded(expected["by_edge"])
        assert found.report.exit_code == expected["exit_code"]
    else:
        assert {edge: each.verdict for edge, each in found.erasure.verdicts.items()} == expected["by_edge"]


OPEN_ONCE = functools.cache(evidence.open_testimony)


def is_noticed(monkeypatch, first=""):
    """Whether any released record now fails. Those whose name starts with `first` are tried first."""
    monkeypatch.setattr(evidence, "open_testimony", OPEN_ONCE)
    for name in sorted(EXPECTED, key=lambda name: not name.startswith(first)):
        try:
            test_it_checks_as_it_did_when_released(name)
        except AssertionError:
            return True
    return False


@slow
def test_nothing_is_noticed_while_nothing_is_changed(monkeypatch):
    assert not is_noticed(monkeypatch)


@long
@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize("name", [name for name in vars(thresholds) if name.isupper()])
def test_a_changed_threshold_is_noticed(monkeypatch, name, direction):
    monkeypatch.setattr(thresholds, name, nudged(getattr(thresholds, name), direction))
    assert is_noticed(monkeypatch)


@slow
@pytest.mark.parametrize("direction", [-1, 1])
@pytest.mark.parametrize("name", REPAIRS)
def test_a_repairs_changed_threshold_is_noticed(monkeypatch, name, direction):
    changed = replace(REPAIRS[name], threshold=nudged(REPAIRS[name].threshold, direction))
    monkeypatch.setitem(REPAIRS, name, changed)
    assert is_noticed(monkeypatch, f"class-{name}")


LISTS = {
    "class": (class_checks, "CHECKS"),
    "alone": (class_checks, "CHECKS_WITHOUT_BEFORE"),
    "records": (group_checks, "CHECKS"),
    "receipt": (receipt, "CHECKS"),
}


@long
@pytest.mark.parametrize(
    ("kind", "number"), [(kind, n) for kind, home in LISTS.items() for n in range(len(getattr(*home)))]
)
def test_a_dropped_check_is_noticed(monkeypatch, kind, number):
    checks = getattr(*LISTS[kind])
    monkeypatch.setattr(*LISTS[kind], checks[:number] + checks[number + 1 :])
    assert is_noticed(monkeypatch, kind)

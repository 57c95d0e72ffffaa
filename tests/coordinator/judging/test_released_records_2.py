"""Commit d4f10ab signed these records of rules 2, which lie on each side of every threshold and check.

They must keep their verdicts. See fixtures/released/make_records_2.py.
"""

import copy
import json
import re

import pytest
from cryptography import x509

from released import nudged, unpacked
from splitaudit.judging.rules.v2 import class_checks, group_checks, receipt, thresholds
from splitaudit.judging.rules.v2.repairs import FINETUNED
from splitaudit.reports.checking import check_content
from splitaudit_common.evidence.answers import PLACEMENTS
from support import slow

FILES = unpacked("records-2.tar.xz")
EXPECTED = json.loads(FILES["expected.json"])
CA = x509.load_pem_x509_certificate(FILES["ca.pem"])

# A record signs each check's outcome, so almost any change makes it fail. The tests ask for more than that.
OTHER_VERDICT = r"\.(verdict|doubt) is "
OTHER_QUESTION = "no signed answer"


def checked(name):
    return check_content(FILES[f"{name}.json"], CA)


@pytest.mark.parametrize("name", EXPECTED)
def test_it_checks_as_it_did_when_released(name):
    result, expected = checked(name), EXPECTED[name]
    assert result.intact == (expected["problem"] is None), result.problem
    assert (result.verdict, result.basis) == (expected["verdict"], expected["basis"])
    assert result.intact or expected["problem"] in result.problem


def some_record_fails(prefix, problem=OTHER_VERDICT):
    """A record's name starts with the threshold or the check that it was made for."""
    names = [name for name in EXPECTED if name.startswith(prefix)]
    return any(re.search(problem, checked(name).problem or "") for name in names)


def paths_in(value, path):
    """Yields the path to each number in a threshold, which may be a pair or a table."""
    if isinstance(value, dict | tuple):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[key], (*path, key))
    else:
        yield path


def nudged_at(value, path, direction):
    if not path:
        return nudged(value, direction)
    changed = list(value) if isinstance(value, tuple) else copy.copy(value)
    changed[path[0]] = nudged_at(value[path[0]], path[1:], direction)
    return type(value)(changed)


def dotted(path):
    return ".".join(map(str, path))


# A tail must end where a bin does, so those two have tests of their own.
NAMES = [name for name in vars(thresholds) if name.isupper() and name not in ("TAILS", "DECIDING_TAIL")]
PATHS = [path for name in NAMES for path in paths_in(getattr(thresholds, name), (name,))]
DIRECTIONS = pytest.mark.parametrize("direction", [-1, 1])


@slow
@DIRECTIONS
@pytest.mark.parametrize("path", PATHS, ids=dotted)
def test_a_changed_threshold_is_noticed(monkeypatch, path, direction):
    name = path[0]
    monkeypatch.setattr(thresholds, name, nudged_at(getattr(thresholds, name), path[1:], direction))
    if name in ("RELEARNING", "FINE_TUNING"):
        assert some_record_fails(name, f"{OTHER_QUESTION}|{OTHER_VERDICT}")
    else:
        assert some_record_fails(dotted(path))


@slow
@DIRECTIONS
def test_the_fine_tunes_changed_threshold_is_noticed(monkeypatch, direction):
    monkeypatch.setitem(vars(FINETUNED), "threshold", nudged(FINETUNED.threshold, direction))
    assert some_record_fails("FINETUNED")


@slow
@DIRECTIONS
def test_another_deciding_tail_is_noticed(monkeypatch, direction):
    neighbour = PLACEMENTS[PLACEMENTS.index(thresholds.DECIDING_TAIL) + direction]
    monkeypatch.setattr(thresholds, "DECIDING_TAIL", neighbour)
    assert some_record_fails("DECIDING_TAIL")


@slow
@pytest.mark.parametrize("dropped", thresholds.TAILS)
def test_a_dropped_tail_is_noticed(monkeypatch, dropped):
    monkeypatch.setattr(thresholds, "TAILS", tuple(tail for tail in thresholds.TAILS if tail != dropped))
    assert some_record_fails(f"TAIL_Z-top-{dropped}")
    assert some_record_fails(f"TAIL_Z-bottom-{dropped}")


def drop_check(monkeypatch, module, number):
    checks = module.CHECKS
    monkeypatch.setattr(module, "CHECKS", checks[:number] + checks[number + 1 :])
    return checks[number]


MODULES = {"class": class_checks, "records": group_checks}


@slow
@pytest.mark.parametrize(
    ("kind", "number"), [(kind, n) for kind, module in MODULES.items() for n in range(len(module.CHECKS))]
)
def test_a_dropped_check_is_noticed(monkeypatch, kind, number):
    check = drop_check(monkeypatch, MODULES[kind], number)
    assert some_record_fails(f"{kind}-{check.test.__name__}")


@slow
@pytest.mark.parametrize("number", range(len(receipt.CHECKS)))
def test_a_dropped_check_of_a_receipt_lets_an_unfinished_one_through(monkeypatch, number):
    name = f"receipt-{drop_check(monkeypatch, receipt, number).__name__}"
    assert EXPECTED[name]["problem"]
    assert checked(name).intact

"""Exact receipts that a dishonest coordinator signs, and the size of what is written."""

import numpy as np
import pytest

import splitaudit
from forging import Forger
from photos import FAST, Cameras, path_of
from rig import Rig
from splitaudit import Records
from splitaudit.judging.rules.v2 import receipt as rules
from splitaudit_common.states import provenance
from support import FIXTURES, ROOT, long

HELD = {"gate": range(30), "yard": range(100, 130)}


def erased(rig, out):
    old = rig.site.train(activate=True, **FAST).version
    old = rig.site.versions().versions[old].version
    rig.site.erase("one", Records([f"gate:{path_of(3)}"]), out=out, delete_originals=True)
    return old


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with Cameras(root := tmp_path_factory.mktemp("made"), HELD) as rig:
        return rig.folder, root / "one", erased(rig, root)


@pytest.fixture
def forger(made):
    return Forger(*made[:2], "receipt.json")


def answering(node, kind, **changes):
    """As if that node had truly answered so, and the coordinator had signed a receipt all the same."""

    def forge(forger, old):
        def edit(testimony):
            for fact in testimony["facts"]:
                if fact["question"]["kind"] == kind:
                    answer = fact["answer"]
                    answer |= {k: v(answer[k], old) if callable(v) else v for k, v in changes.items()}

        forger.resign(forger.find(node, kind), node, edit)

    return forge


def asking(**changes):
    def forge(forger, old):
        question = forger.predicate["question"]
        question |= {key: change(question[key], old) for key, change in changes.items()}
        forger.statement["subject"][0]["digest"]["sha256"] = type(old)(**question["version"]).digest()

    return forge


FORGERIES = {
    "every_edge_confirmed": asking(edges=lambda edges, _: [*edges, "shed"]),
    "same_samples_excluded_everywhere": answering("yard", "account", contents="0" * 64),
    "every_record_found": asking(ids=lambda ids, _: [*ids, "0" * len(ids[0])]),
    "server_serves_the_version": asking(version=lambda _, old: old.model_dump()),
    "only_clean_states_served": answering("yard", "account", free=[]),
    "only_clean_states_stored": answering("server", "stock", optimisers=lambda _, old: [old.server]),
    "no_decoded_copies": answering("gate", "account", cached=1),
    "originals_deleted": answering("gate", "account", files=1),
}


@pytest.mark.parametrize("check", rules.CHECKS, ids=lambda check: check.__name__)
def test_each_check_stops_a_false_receipt(forger, made, monkeypatch, check):
    monkeypatch.setattr(rules, "CHECKS", (check,))
    assert forger.problem() is None
    FORGERIES[check.__name__](forger, made[2])
    assert "was not complete" in forger.problem()


def test_the_manual_lists_every_check_in_order():
    text = (ROOT / "docs" / "reference" / "checks.md").read_text()
    places = [text.index(f"| `{check.__name__}` |") for check in rules.CHECKS]
    assert places == sorted(places)


def test_no_answer_can_be_left_out(made):
    for position in range(len(Forger(*made[:2], "receipt.json").testimonies)):
        del (forger := Forger(*made[:2], "receipt.json")).testimonies[position]
        assert not forger.check().intact


def test_an_edge_cannot_be_left_off_the_roll(forger):
    forger.predicate["question"]["edges"] = forger.predicate["visits"][0]["roll"]["edges"] = ["gate"]
    assert "another nonce or question" in forger.problem()


def test_a_state_with_no_history_is_not_clean(forger):
    answering("server", "trace", entries=lambda entries, _: entries[:1])(forger, None)
    assert not forger.check().intact


def test_a_kept_receipt_of_format_2_checks():
    kept = FIXTURES / "format-2"
    found = splitaudit.check(kept / "receipt.json", kept / "ca.pem", [f"gate:{path_of(3)}"])
    assert (found.exit_code, found.verdict, found.erasure.exact) == (0, "complete", True)
    assert splitaudit.check(kept / "record.json", kept / "ca.pem").report.claims


def age(store, entries):
    """As years of rollouts would. One write, where a node would sync each line."""
    lines = (store / "log.jsonl").read_bytes().splitlines()
    last = provenance._Line.model_validate_json(lines[-1])
    for index in range(len(lines), entries):
        entry = last.entry.model_copy(update={"index": index, "previous": last.sha256})
        lines.append((last := provenance._Line(entry=entry, sha256=entry.digest())).to_json())
    (store / "log.jsonl").write_bytes(b"\n".join([*lines, b""]))


@long
def test_a_receipt_does_not_grow_with_the_log(made, tmp_path):
    with Cameras(tmp_path, HELD) as rig:
        rig.kill("server")
        age(rig.folder / "server" / "store", 100_000)
        rig.start("server")
        erased(rig, tmp_path)
    old, new = (folder / "receipt.json" for folder in (tmp_path / "one", made[1]))
    assert rig.checked(old).erasure.attestation.nodes["server"].measurement.log_length > 100_000
    print(old.stat().st_size, new.stat().st_size)
    assert old.stat().st_size <= 1.1 * new.stat().st_size


@long
def test_a_record_grows_with_the_classes_and_not_with_their_square(tmp_path):
    sizes = []
    for classes in (100, 1000):
        labels, folder = np.arange(2 * classes) % classes, tmp_path / str(classes)
        inputs = np.random.RandomState(0).normal(size=(len(labels), 1, 8, 8)).astype(np.float32)
        np.savez(f"{folder}.npz", x_train=inputs, y_train=labels, x_test=inputs + 0.1, y_test=labels)
        code = FIXTURES / "user_project" / "cameras.py"
        setup = splitaudit.Setup(
            model=f"{code}:net", arguments={"classes": classes}, cut="b", data=f"{folder}.npz"
        )
        with Rig(splitaudit.init(folder, setup).site.parent) as rig:
            rig.site.audit(locations=["server"], out=folder / "out")
        assert splitaudit.check(folder / "out" / "record.json", folder / "ca.pem").intact
        sizes.append((folder / "out" / "record.json").stat().st_size)
    print(sizes)
    assert sizes[1] <= 12 * sizes[0]

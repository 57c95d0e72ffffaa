"""Records, and a dishonest peer who holds real keys of the site."""

import base64
import csv
import json
import re
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from xml.etree import ElementTree

import jsonschema
import pytest
from hypothesis import given, strategies as st
from securesystemslib.dsse import Envelope as TheirEnvelope
from securesystemslib.signer import SSlibKey

import splitaudit
from forging import Forger
from splitaudit.reports.checking import MOST_BYTES, check_content
from splitaudit.reports.record import Statement
from splitaudit_common.identity.certificates import Authority, certificate_pem
from splitaudit_common.identity.keyring import read_certificate
from splitaudit_common.identity.signing import decode
from support import FIXTURES, HOSTILE, ROOT, cli, cli_error, cli_json

KEPT = FIXTURES / "format-1"


@pytest.fixture(scope="module")
def out(site, phantom, tmp_path_factory):
    site.verify(before="original", after="phantom", forget=1, out=(folder := tmp_path_factory.mktemp("out")))
    return folder


@pytest.fixture
def forger(site, out):
    return Forger(site.fleet.folder, out)


@pytest.fixture
def first_format(site, phantom, tmp_path):
    """A record with whole logs in place of excerpts, as the first release wrote them."""
    report = site.verify(before="original", after="phantom", forget=1, rules=1, out=tmp_path)
    forger, attested = Forger(site.fleet.folder, tmp_path), report.setting.attestation.nodes
    logs = {
        node: [entry.model_dump(mode="json") for entry in log[: attested[node].measurement.log_length]]
        for node, log in site.log().logs.items()
    }
    forger.predicate.update(format=1, logs=logs)
    assert forger.problem() is None
    return forger


def test_a_genuine_record_of_a_phantom_exits_0_and_loads_no_torch(out):
    found = cli_json("check", out / "record.json", "--trust", out / "ca.pem")
    assert (found["intact"], found["verdict"]) == (True, "phantom")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "splitaudit",
        "check",
        out / "record.json",
        "--trust",
        out / "ca.pem",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert found["ca_fingerprint"] in done.stdout and "a source that you trust" in done.stdout
    assert "cryptography" in done.stderr and not re.search(r"\| +(torch|grpc|numpy)$", done.stderr, re.M)


def test_a_foreign_ca_exits_4(out, tmp_path):
    (tmp_path / "ca.pem").write_bytes(certificate_pem(Authority.create().certificate))
    assert (
        "not issued by the trusted CA"
        in cli("check", out / "record.json", "--trust", tmp_path / "ca.pem", code=4).stdout
    )


def test_signing_again_without_a_change_is_no_forgery(forger):
    forger.resign(forger.find("server", "attest"), "server")
    assert forger.problem() is None


def test_an_edited_count(forger):
    def more_right(testimony):
        testimony["facts"][0]["answer"]["cells"][1][7] += 1

    signed = forger.find("edge-1", "count")
    signed["envelope"]["payload"] = base64.b64encode(forger.edited(signed, more_right)).decode()
    assert "signature of edge-1 does not match" in forger.problem()


def test_an_edited_verdict_signed_again_by_the_coordinator(forger):
    forger.predicate["report"]["verdict"] = "not-state-induced"
    assert "report.verdict is 'not-state-induced', but the signed counts give 'phantom'" in forger.problem()


@pytest.mark.parametrize(
    "edit",
    [
        lambda statement: statement["predicate"]["report"].update(rules=99, novelty=1),
        lambda statement: statement["predicate"].update(format=4, novelty=1),
        lambda statement: statement.update(predicateType="urn:splitaudit:receipt:v9"),
    ],
)
def test_a_record_from_a_later_release_asks_for_an_upgrade_unless_it_is_forged(forger, out, tmp_path, edit):
    edit(forger.statement)
    (tmp_path / "later.json").write_bytes(forger.signed())
    assert "Upgrade splitaudit" in cli_error(
        "check", tmp_path / "later.json", "--trust", out / "ca.pem", code=2
    )
    assert "no coordinator" in forger.problem(signer="edge-1")


@pytest.mark.parametrize(
    "edit",
    [
        lambda statement: statement["predicate"]["report"].update(rules=0),
        lambda statement: statement.update(predicateType="urn:splitaudit:record:v0"),
    ],
)
def test_a_record_of_rules_or_a_format_that_never_were_is_forged(forger, edit):
    edit(forger.statement)
    assert not forger.check().intact


def test_a_repair_left_out(forger):
    forger.predicate["testimonies"].remove(forger.find("server", "recalibration"))
    assert "no signed answer of server" in forger.problem()


def test_counts_passed_off_as_another_versions(forger, site):
    forger.predicate["question"]["after"][0]["version"] = next(
        iter(site.status().registry.versions.values())
    ).version.model_dump()
    assert "subject is not the versions that were measured" in forger.problem()


def test_a_question_changed_after_the_nodes_answered(forger):
    forger.predicate["question"]["edges"] *= 2
    assert "another nonce or question" in forger.problem()


def test_a_log_entry_that_cannot_be_hashed(first_format):
    questions = (
        each["fact"]["question"] for each in first_format.predicate["logs"]["server"] if each["fact"]
    )
    next(each for each in questions if "number" in each)["number"] = 2**60
    assert "no valid hash" in first_format.problem()


def test_a_replayed_attestation(forger, site):
    forger.find("server", "attest").update(site.fleet.server.attest("0" * 64).model_dump())
    assert "replay" in forger.problem()


@pytest.mark.parametrize("signer", ["edge-1", "coordinator"])
def test_another_role_signing_as_the_server(forger, signer):
    forger.resign(forger.find("server", "attest"), signer)
    assert "signed as server" in forger.problem()


def test_an_edge_signing_the_record(forger):
    assert "no coordinator" in forger.problem(signer="edge-1")


def test_halves_of_different_versions(forger):
    def other_version(testimony):
        testimony["facts"][0]["answer"]["served"][0]["version"]["server"] = "a" * 64

    forger.resign(forger.find("edge-1", "attest"), "edge-1", other_version)
    assert "which the server does not serve" in forger.problem()


def test_a_shortened_log(first_format):
    logs = first_format.predicate["logs"]
    whole = logs["server"]
    for position in (len(whole) - 1, 0, 3):
        logs["server"] = whole[:position] + whole[position + 1 :]
        assert "the log of server" in first_format.problem()


def test_an_excerpt_of_a_log_left_out(forger):
    forger.testimonies.remove(forger.find("server", "trace"))
    assert "no signed answer of server" in forger.problem()


def test_a_wrong_payload_type(forger):
    assert "payload type" in forger.problem(payload_type="application/json")
    forger.resign(forger.find("server", "attest"), "server", payload_type="application/vnd.in-toto+json")
    assert "payload type" in forger.problem()


def test_a_dropped_signature(forger, out):
    envelope = json.loads((out / "record.json").read_text()) | {"signatures": []}
    assert "0 signatures" in check_content(json.dumps(envelope).encode(), forger.ca).problem
    forger.find("edge-1", "count")["envelope"]["signatures"] = []
    assert "0 signatures" in forger.problem()


def test_certificates_are_judged_at_the_records_time(forger):
    forger.predicate["time"] = (datetime.now(timezone.utc) + timedelta(days=900)).isoformat()
    assert "is valid from" in forger.problem()


def leaves(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [path] * bool(path) + [leaf for key, child in children for leaf in leaves(child, (*path, key))]


RECORD, CA = (KEPT / "verify.json").read_bytes(), read_certificate(KEPT / "ca.pem")


@given(
    st.integers(0, len(RECORD) - 1) | st.integers(len(RECORD) - 220, len(RECORD) - 1),
    st.binary(max_size=3),
    st.integers(0, 3),
)
def test_a_record_with_changed_bytes_is_never_accepted_as_other_content(place, inserted, removed):
    changed = RECORD[:place] + inserted + RECORD[place + removed :]
    if check_content(changed, CA).intact:
        assert base64.b64decode(json.loads(changed)["payload"]) == base64.b64decode(
            json.loads(RECORD)["payload"]
        )


def test_a_coordinator_that_changes_any_field_cannot_change_what_is_found(site, out):
    honest = Forger(site.fleet.folder, out).check().report.claims[0].judgements
    paths = leaves(Forger(site.fleet.folder, out).statement)

    @given(
        st.sampled_from(paths),
        st.sampled_from([None, 0, -1, 7, 0.5, 1e300, "", "edge", [], {}, True, "a" * 64]),
    )
    def mutate(path, value):
        forger = Forger(site.fleet.folder, out)
        parent = forger.statement
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        try:
            result = forger.check()
        except splitaudit.InputError as error:
            assert "Upgrade" in str(error) and path[-1] in ("rules", "format")
            return
        assert not result.intact or result.report.claims[0].judgements == honest

    mutate()


def test_url_safe_base64_is_as_good_as_the_other_kind():
    envelope = json.loads(RECORD)
    for holder, field in ((envelope, "payload"), (envelope["signatures"][0], "sig")):
        holder[field] = base64.urlsafe_b64encode(base64.b64decode(holder[field])).decode().rstrip("=")
    assert check_content(json.dumps(envelope).encode(), CA).intact
    assert decode("-_8") == decode("+/8=") == b"\xfb\xff"


def test_an_oversized_or_deeply_nested_record_is_refused(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    assert "limit of 512 MiB" in cli_error("check", tmp_path / "large", "--trust", KEPT / "ca.pem", code=2)
    deep = b'{"predicate":' + b"[" * 100_000
    inside = json.loads(RECORD) | {"payload": base64.b64encode(deep).decode()}
    for content in (deep, json.dumps(inside).encode()):
        assert "recursion limit" in check_content(content, CA).problem


def test_another_dsse_implementation_verifies_the_envelope(site, out):
    envelope = TheirEnvelope.from_dict(json.loads((out / "record.json").read_text()))
    key = SSlibKey.from_crypto(
        site.fleet.keyring.certificate.public_key(), keyid=next(iter(envelope.signatures))
    )
    assert envelope.verify([key], 1) == {key.keyid: key}
    assert json.loads(envelope.payload)["_type"] == "https://in-toto.io/Statement/v1"


def test_the_published_schema_is_current_and_fits_a_record(forger):
    schema = json.loads((ROOT / "docs" / "record.schema.json").read_text())
    jsonschema.validate(forger.statement, schema)
    ours = Statement.model_json_schema()["$defs"]
    assert {name: set(each["properties"]) for name, each in schema["$defs"].items()} == {
        name: set(each["properties"]) for name, each in ours.items()
    }


@pytest.mark.parametrize(("name", "verdict"), [("verify", "phantom"), ("audit", None)])
def test_a_record_of_format_1_opens(name, verdict):
    result = splitaudit.check(KEPT / f"{name}.json", KEPT / "ca.pem")
    assert (result.problem, result.verdict) == (None, verdict)


def test_hostile_class_names_stay_text(two_edges, tmp_path):
    site = ["--site", two_edges.fleet.folder / "site.toml"]
    shown = cli("audit", *site, "--edge", "edge-1", "--out", tmp_path).stdout
    assert HOSTILE[0] in shown and HOSTILE[2] in shown
    claim = ["--before", "original", "--after", "original", "--forget", "0,1,2", "--out", tmp_path / "v"]
    shown += cli("verify", *site, *claim, code=4).stdout
    shown += cli("check", tmp_path / "record.json", "--trust", tmp_path / "ca.pem").stdout
    shown += cli_error("audit", *site, "--forget", "none", code=2)
    assert "\x1b" not in shown and r"\x1b[31m" in shown
    for page in (tmp_path / "report.html", tmp_path / "v" / "report.html"):
        html = page.read_text()
        assert "<script" not in html and "&lt;script&gt;" in html and "\x1b" not in html
        assert not re.search(r'(src|href)="(?!data:)', html), "the page must work offline"
    figure = ElementTree.parse(tmp_path / "classes.svg")
    assert {HOSTILE[0], HOSTILE[2]} <= {element.text for element in figure.iter()}
    names = {row["forget_name"] for row in csv.DictReader((tmp_path / "report.csv").read_text().splitlines())}
    assert "'" + HOSTILE[3] in names


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_node_name_is_refused(tmp_path, name):
    edge = f'[[edges]]\nname = {json.dumps(name)}\naddress = "127.0.0.1:2"'
    (tmp_path / "hosts.toml").write_text(f'[server]\naddress = "127.0.0.1:1"\n{edge}')
    with pytest.raises(splitaudit.InputError, match=r"edges\.0\.name"):
        splitaudit.init(tmp_path / "site", splitaudit.Setup(), tmp_path / "hosts.toml")

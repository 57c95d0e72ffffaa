import shutil
import socket
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest

from splitaudit.provision.doctor import computing, machine
from splitaudit.provision.doctor.checks import Diagnosis
from splitaudit.provision.doctor.connecting import check_route
from splitaudit.provision.doctor.diagnosing import node_checks
from splitaudit_common.config import NodeConfig
from splitaudit_common.documents import read_toml
from splitaudit_common.errors import NodeError
from splitaudit_common.identity.certificates import Authority, Holder, certificate_pem, key_pem, new_key
from splitaudit_common.identity.keyring import Keyring
from splitaudit_common.rpc.serving import listen
from splitaudit_common.rpc.v1.node_pb2_grpc import ComputeServicer, add_ComputeServicer_to_server
from support import cli, cli_json

NOW = datetime.now(timezone.utc)


@pytest.fixture
def edge(site, tmp_path):
    """A copy of a running edge's folder, to spoil."""
    shutil.copytree(site.fleet.folder / "edge-1", tmp_path / "edge", ignore=shutil.ignore_patterns("store"))
    return read_toml(NodeConfig, tmp_path / "edge" / "node.toml")


@pytest.fixture
def fake_torch(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "torch.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return install


@pytest.fixture
def port():
    """A port that is ours, and refuses connections until it listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held, f"127.0.0.1:{held.getsockname()[1]}"


def checks_of(config, moment=NOW):
    return {check.name: check for check in node_checks(config, moment)}


def test_a_running_edge_passes_and_nothing_is_changed(site):
    folder = site.fleet.folder / "edge-1"

    def files():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}

    before = files()
    checks = {each["name"]: each for each in cli_json("doctor", "--config", folder / "node.toml")["checks"]}
    assert set(checks) == {
        "config",
        "torch",
        "memory",
        "disk",
        "clock",
        "folder",
        "key",
        "certificate",
        "route",
    }
    assert {checks[name]["status"] for name in ("torch", "folder", "key", "certificate", "route")} == {"ok"}
    assert files() == before


def test_a_server_has_no_route_to_check(site):
    checks = checks_of(read_toml(NodeConfig, site.fleet.folder / "server" / "node.toml"))
    assert {name: each.status for name, each in checks.items()} == dict.fromkeys(
        ("folder", "key", "certificate"), "ok"
    )


def test_an_illegal_instruction_and_a_missing_file_are_findings(fake_torch, tmp_path):
    fake_torch(
        "import resource, signal\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "signal.raise_signal(signal.SIGILL)"
    )
    shown = cli("doctor", "--config", tmp_path / "[red]\x1b[2J.toml", code=2).stdout
    assert "illegal instruction" in shown and "torch==2.9.1" in shown
    assert "cannot read" in shown and "[red]\\x1b[2J.toml" in shown and "available of" in shown


@pytest.mark.parametrize(
    ("source", "found", "fix"),
    [
        ("raise RuntimeError('CUDA error: no kernel image\\nFor debugging')", "no kernel image", "JetPack"),
        ("raise RuntimeError('Numpy is not available')", "Numpy is not", "numpy<2"),
        ("import signal; signal.raise_signal(signal.SIGKILL)", "killed", "swap"),
        ("""print('{"version": "2", "difference": 0.5}'); exit()""", "5.0e-01", "JetPack"),
        ("""print('{"version": "2", "difference": NaN}'); exit()""", "nan", "JetPack"),
    ],
)
def test_each_way_that_torch_fails_has_its_fix(fake_torch, source, found, fix):
    fake_torch(source)
    check = computing.check_torch("cuda")
    assert check.status == "failed" and found in check.found and fix in check.fix


def test_a_stuck_probe_is_stopped(fake_torch, monkeypatch):
    fake_torch("import time; time.sleep(60)")
    monkeypatch.setattr(computing, "PROBE_SECONDS", 0.2)
    assert "did not end" in computing.check_torch("cpu").found


@pytest.mark.parametrize(
    ("total", "free", "status"), [(430, 300, "failed"), (1850, 500, "warning"), (1850, 1500, "ok")]
)
def test_memory(tmp_path, total, free, status):
    (tmp_path / "meminfo").write_text(f"MemTotal: {total << 10} kB\nMemAvailable: {free << 10} kB\nHuge: 0\n")
    assert machine.check_memory(tmp_path / "meminfo").status == status


@pytest.mark.parametrize(("free", "status"), [(10, "failed"), (500, "warning"), (5000, "ok")])
def test_disk(tmp_path, monkeypatch, free, status):
    monkeypatch.setattr(shutil, "disk_usage", {tmp_path: SimpleNamespace(free=free << 20)}.get)
    assert machine.check_disk(tmp_path / "not" / "made").status == status


@pytest.mark.parametrize(
    ("synchronised", "year", "status"),
    [(True, 2100, "ok"), (False, 2100, "warning"), (False, 1970, "failed")],
)
def test_clock(monkeypatch, synchronised, year, status):
    monkeypatch.setattr(machine, "_synchronised", lambda: synchronised)
    assert machine.check_clock(datetime(year, 1, 1, tzinfo=timezone.utc)).status == status


@pytest.mark.parametrize(
    ("days", "status", "found", "fix"),
    [
        (-40, "failed", "not valid until", "timedatectl"),
        (770, "warning", "expires in 5", "splitaudit identity renew"),
        (830, "failed", "expired on", "splitaudit identity renew"),
    ],
)
def test_dates_are_told_apart(edge, days, status, found, fix):
    check = checks_of(edge, NOW + timedelta(days=days))["certificate"]
    assert check.status == status and found in check.found and fix in check.fix


def test_a_wrong_key_is_not_blamed_on_the_ca_or_the_route(edge):
    edge.tls.key.write_bytes(key_pem(new_key()))
    checks = checks_of(edge)
    assert "is not the key of" in checks["key"].found
    assert checks["certificate"].status == "ok" and "not tried" in checks["route"].found
    assert Diagnosis(checks=tuple(checks.values())).exit_code == 2


def test_a_wrong_ca_is_not_blamed_on_the_key(edge):
    edge.tls.ca.write_bytes(certificate_pem(Authority.create().certificate))
    checks = checks_of(edge)
    assert "was not issued by the CA" in checks["certificate"].found and checks["key"].status == "ok"


def test_the_certificate_of_another_node(edge):
    check = checks_of(edge.model_copy(update={"name": "edge-2"}))["certificate"]
    assert check.status == "failed" and "belongs to edge-1" in check.found


def test_a_key_that_others_can_read_is_a_warning(edge):
    edge.tls.key.chmod(0o644)
    checks = checks_of(edge)
    assert checks["key"].status == "warning" and checks["key"].fix == f"chmod 600 {edge.tls.key}"
    assert Diagnosis(checks=tuple(checks.values())).exit_code == 0


def test_a_stopped_server_alone_is_exit_3(edge, port):
    checks = checks_of(edge.model_copy(update={"server": port[1]}))
    assert "refused the connection" in checks["route"].found
    assert Diagnosis(checks=tuple(checks.values())).exit_code == 3


def test_a_silent_server_times_out(edge, port):
    port[0].listen()
    assert "timed out" in check_route(port[1], Keyring.read(edge.tls), seconds=0.3).found


def test_a_name_that_does_not_resolve(edge):
    # No label may be this long, so the resolver gives up without sending a query.
    assert "was not resolved" in check_route(f"{'x' * 70}.invalid:7000", Keyring.read(edge.tls)).found


def test_the_server_of_another_site_fails_tls(site, edge):
    other, key, holder = Authority.create(), new_key(), Holder("edge-1", "edge")
    stranger = Keyring(holder, key, other.issue(holder, key.public_key()), other.certificate)
    assert "TLS failed" in check_route(edge.server, stranger).found
    # Here it is the server that does not trust the edge, and only closes the socket.
    distrusted = Keyring(holder, key, stranger.certificate, Keyring.read(edge.tls).ca)
    assert "TLS failed" in check_route(edge.server, distrusted).found


def test_a_refusal_is_passed_on(site, edge, port):
    class Refusing(ComputeServicer):
        def Serve(self, request_iterator, context):
            raise NodeError("edge-1 is revoked")

        Drive = Serve

    port[0].close()
    server = listen(
        port[1], Keyring.read(read_toml(NodeConfig, site.fleet.folder / "server" / "node.toml").tls)
    )
    add_ComputeServicer_to_server(Refusing(), server)
    server.start()
    try:
        check = check_route(port[1], Keyring.read(edge.tls))
    finally:
        server.stop(0)
    assert check.status == "failed" and "does not accept this edge: edge-1 is revoked" in check.found


def test_data_that_cannot_be_deleted_is_a_warning(edge, tmp_path, monkeypatch):
    (photos := tmp_path / "photos").mkdir()
    config = edge.replacing(data=edge.data.replacing(source=str(photos)))
    assert "can be written" in machine.check_folder(config).found
    # Root may write anywhere, whatever the folder's mode says.
    monkeypatch.setattr(machine.os, "access", lambda path, mode: path != photos)
    assert "no erasure can delete an original" in machine.check_folder(config).found

import base64
import hashlib
import shutil
import subprocess
import time

import pytest

from forging import Forger
from splitaudit.provision.identity.replacing import replace
from splitaudit_common.errors import InputError, IntegrityError
from splitaudit_common.identity.keyring import read_certificate
from splitaudit_common.identity.signing import Signed
from splitaudit_common.identity.tpm import Tpm
from splitaudit_common.node.process import read_config
from support import cli, cli_json

pytestmark = pytest.mark.skipif(
    not (shutil.which("swtpm") and shutil.which("tpm2_quote")), reason="needs swtpm and tpm2-tools"
)


@pytest.fixture
def start_tpm(tmp_path_factory):
    started = []

    def start():
        folder = tmp_path_factory.mktemp("tpm")
        sockets = ["--server", f"type=unixio,path={folder}/s", "--ctrl", f"type=unixio,path={folder}/s.ctrl"]
        state = ["--tpmstate", f"dir={folder}", "--flags", "not-need-init,startup-clear"]
        started.append(subprocess.Popen(["swtpm", "socket", "--tpm2", *sockets, *state]))
        while not (folder / "s.ctrl").exists():
            assert started[-1].poll() is None
            time.sleep(0.02)
        return f"swtpm:path={folder}/s"

    yield start
    for process in started:
        process.terminate()
        process.wait()


def enrol(opened, name, tcti):
    config = opened.folder / name / "node.toml"
    config.write_text(config.read_text() + f'\n[tpm]\ntcti = "{tcti}"\n')
    with pytest.raises(InputError, match="Enrol the TPM's key first"):
        Tpm.of_node(*read_config(config, "server" if name == "server" else "edge"))
    cli("tpm", "key", "--config", config, "--out", key := opened.folder / f"{name}.pub")
    cli(
        "tpm", "enrol", name, key, "--site", opened.folder / "site.toml", "--out", config.with_name("tpm.pem")
    )


def test_a_site_that_requires_a_tpm(opened, start_tpm, tmp_path):
    site_file, tctis = opened.folder / "site.toml", {"edge-1": start_tpm(), "server": start_tpm()}
    site_file.write_text(site_file.read_text().replace("require_tpm = []", 'require_tpm = ["edge-1"]'))
    assert "requires its TPM" in cli_json("attest", "--site", site_file, code=4)["problems"][0]
    enrol(opened, "edge-1", tctis["edge-1"])
    opened.start("edge-1")
    opened.site.audit(forget=0, locations=["edge"], out=tmp_path / "out")

    forger = Forger(opened.folder, tmp_path / "out")
    nodes = forger.check().report.setting.attestation.nodes
    assert (nodes["edge-1"].signer, nodes["server"].signer) == ("tpm", "software")
    signed = forger.find("edge-1", "attest")
    for part in ("message", "signature"):
        (tmp_path / part).write_bytes(base64.b64decode(signed["quote"][part]))
    digest = hashlib.sha256(base64.b64decode(signed["envelope"]["payload"])).hexdigest()
    check = [
        "tpm2_checkquote",
        "-u",
        opened.folder / "edge-1.pub",
        "-m",
        "message",
        "-s",
        "signature",
        "-g",
        "sha256",
        "-q",
    ]
    assert subprocess.run([*check, digest], cwd=tmp_path, capture_output=True).returncode == 0
    assert subprocess.run([*check, "00" * 32], cwd=tmp_path, capture_output=True).returncode != 0

    def quoted_by(tcti, owner):
        tpm = Tpm(tcti, read_certificate(opened.folder / owner / "tpm.pem"))
        return tpm.countersign(Signed.model_validate(signed)).quote.model_dump()

    replayed = opened.site.fleet.nodes["edge-1"].attest("1" * 64).quote.model_dump()
    enrol(opened, "server", tctis["server"])
    for quote, problem in [
        (quoted_by(tctis["server"], "server"), "not signed by the TPM that is enrolled for it"),
        (quoted_by(tctis["server"], "edge-1"), "does not match what it covers"),
        (replayed, "covers another measurement or nonce"),
        (None, "has no quote"),
    ]:
        signed["quote"] = quote
        assert problem in forger.problem()

    opened.start("server")
    assert replace(opened.folder, ["ca"]).replaced == ("ca",)
    assert {each.signer for each in opened.site.attest().nodes.values()} == {
        "tpm"
    } and opened.site.attest().coherent

    config = opened.folder / "edge-1" / "node.toml"
    config.write_text(config.read_text().partition("\n[tpm]")[0])
    opened.start("edge-1")
    with pytest.raises(IntegrityError, match="requires its TPM"):
        opened.site.audit(forget=0)

"""The command line: what works, and one clear message with the right exit code for what does not."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from PIL import Image

import splitaudit
from splitaudit.cluster.config import SiteConfig
from splitaudit.provision.launching import running
from splitaudit_common.documents import read_toml
from splitaudit_common.models.building import build_model
from splitaudit_common.models.compact import compact_cnn
from support import FIXTURES, USER_MODEL, cli, cli_error, cli_json, digits, exported, long, saved, slow


def processes_naming(text):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [file.parent.name] * (text in file.read_text(errors="replace"))
    return found


def test_classify_gives_the_unsplit_models_answers(site, original, tmp_path):
    model, inputs = compact_cnn(10, 1).eval(), digits("test")[0][:11]
    model.load_state_dict(original)
    files = [tmp_path / f"{number}.png" for number in range(len(inputs))]
    for file, image in zip(files, inputs, strict=True):
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(file)
    config = ["--config", site.fleet.folder / "edge-1" / "node.toml"]
    found = cli_json("classify", *files, *config)["predictions"]
    confidences, labels = model(inputs).softmax(1).max(1)
    assert [each["label"] for each in found] == list(map(str, labels.tolist()))
    assert [each["confidence"] for each in found] == pytest.approx(confidences.tolist(), abs=1e-5)
    files[0].write_text("no image")
    assert "0.png" in cli_error("classify", files[0], *config, code=2)


def test_import_tag_and_export_keep_every_tensor(site, site_file, original, tmp_path):
    changed = original | {"head.fc.bias": original["head.fc.bias"] + 1}
    version = cli_json("import", saved(changed, tmp_path / "new.pt"), "--site", site_file)["version"]
    cli("tag", version[:8], "shifted", "--site", site_file)
    assert (
        cli_json("export", tmp_path / "out.safetensors", "--version", "shifted", "--site", site_file)[
            "version"
        ]
        == version
    )
    assert site.import_checkpoint(tmp_path / "out.safetensors").version == version
    torch.testing.assert_close(exported(site, "shifted", tmp_path), changed, rtol=0, atol=0)
    assert "shifted" in cli("status", "--site", site_file).stdout
    assert "imported with no history (new.pt)" in cli("log", "server", "--site", site_file).stdout


def test_a_users_model_is_copied_whole_and_loads_its_export_strictly(two_edges, tmp_path):
    assert {file.name for file in (two_edges.fleet.folder / "edge-2" / "model").glob("*.py")} == {
        "server.py",
        "blocks.py",
    }
    tensors = exported(two_edges, "original", tmp_path)
    build_model(USER_MODEL, {}, 4, 1).load_state_dict(tensors, strict=True)
    difference = two_edges.diff(
        "original", saved(tensors | {"gain": torch.tensor(3.0)}, tmp_path / "gain.pt")
    )
    assert difference.case == "state-only" and [
        each.other for each in difference.sides["edge"].layers if each.other
    ] == [("gain",)]


def test_inspect_lists_cuts_and_classes():
    found = cli_json("inspect", "--model", USER_MODEL, "--arg", "classes=10", "--data", "digits")
    inside = next(cut for cut in found["cuts"] if cut["layer"] == "block.bn")
    assert (inside["tensors"], inside["bytes_per_sample"], inside["edge_norms"], inside["server_norms"]) == (
        2,
        4096,
        2,
        1,
    )
    assert sum(found["data"]["train"]) + sum(found["data"]["test"]) == 1797
    assert f"Cutting after {found['cut']}" in found["notes"][0]


def test_bad_input_exits_2(site_file, tmp_path):
    (tmp_path / "cut.pt").write_bytes(
        saved(compact_cnn().state_dict(), tmp_path / "rgb.pt").read_bytes()[:9000]
    )
    for arguments, message in [
        (["audit", "--site", site_file, "--checkpoint", tmp_path / "cut.pt"], "truncated"),
        (
            ["audit", "--site", site_file, "--checkpoint", tmp_path / "rgb.pt"],
            "not a checkpoint of this model",
        ),
        (["audit", "--site", site_file, "--forget", "cat"], "unknown class 'cat'"),
        (["audit", "--site", site_file, "--locations", "cloud"], "'edge', 'server', 'joint' or 'all'"),
        (["audit", "--site", site_file, "--batch-size", "0"], "batch_size"),
        (["audit", "--site", tmp_path / "site.toml"], "No such file"),
        (["audit"], "--site"),
        (
            ["verify", "--site", site_file, "--after", "nothing", "--forget", "1"],
            "no file, version or tag 'nothing'",
        ),
        (["tag", "live", "abcdef", "--site", site_file], "mistaken"),
    ]:
        assert message in cli_error(*arguments, code=2)


@long
@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("an unknown class", marks=long),
        pytest.param(signal.SIGINT, marks=slow),
        signal.SIGHUP,
        pytest.param(signal.SIGKILL, marks=long),
    ],
)
def test_a_testbed_leaves_no_process_or_file_behind(original, tmp_path, ending):
    (scratch := tmp_path / "scratch").mkdir()
    options = [
        "--model",
        "compact-cnn",
        "--data",
        "digits",
        "--checkpoint",
        saved(original, tmp_path / "c.pt"),
    ]
    command = [sys.executable, "-m", "splitaudit", "audit", *options, "--forget", "cat"]
    process = subprocess.Popen(
        ["env", "--default-signal", *command],  # a shell's background job ignores some
        stderr=subprocess.PIPE,
        text=True,
        env=(environment := os.environ | {"TMPDIR": str(scratch)}),
    )
    # A node that is still starting would itself sweep up after a killed coordinator.
    while len(list(scratch.glob("*/files/*/store/lock"))) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    if isinstance(ending, int):
        process.send_signal(ending)
    errors = process.communicate()[1]
    codes = {signal.SIGINT: 130, signal.SIGHUP: 129, signal.SIGKILL: -9}
    assert "Traceback" not in errors and process.returncode == codes.get(ending, 2)
    for _ in range(1200 if ending == signal.SIGKILL else 0):  # its nodes stop once they notice
        if processes_naming(str(scratch)):
            time.sleep(0.05)
    assert processes_naming(str(scratch)) == []
    if ending == signal.SIGKILL:
        assert list(scratch.rglob("key.pem"))
        subprocess.run([*command[:3], "--help"], env=environment, capture_output=True, check=True)
    assert not list(scratch.glob("splitaudit-*"))


def test_a_busy_port_and_a_certificate_of_the_wrong_role(site, tmp_path):
    folder = shutil.copytree(site.fleet.folder, tmp_path / "copy")
    assert "port is in use" in cli_error("server", "--config", folder / "server" / "node.toml", code=2)
    for name in ("cert.pem", "key.pem"):
        shutil.copy(folder / "edge-1" / name, folder / name)
        shutil.copy(folder / "edge-1" / name, folder / "server" / name)
    assert "in the role edge" in cli_error("server", "--config", folder / "server" / "node.toml", code=2)
    assert "has the role edge" in cli_error("audit", "--site", folder / "site.toml", code=3)


@long
def test_a_node_that_dies_is_named_and_one_that_is_stopped_ends_cleanly(tmp_path):
    made = splitaudit.init(tmp_path / "site", splitaudit.Setup())
    with pytest.raises(splitaudit.InputError, match="not empty"):
        splitaudit.init(tmp_path / "site", splitaudit.Setup())
    with splitaudit.Site(made.site) as site, running(site.fleet) as nodes:
        site.fleet.progress = lambda label, _: label == "Recalibrating" and nodes["edge-1"].process.kill()
        with pytest.raises(splitaudit.NodeError, match="edge-1"):
            site.audit()
        assert "edge-1 at 127.0.0.1" in cli_error("audit", "--site", made.site, code=3)
        found = cli_json("status", "--site", made.site, code=3)
        assert (found["coherent"], list(found["away"])) == (False, ["edge-1"])
        nodes["server"].process.send_signal(signal.SIGTERM)
        assert nodes["server"].process.wait(30) == 0
    events = [
        json.loads(line)["event"]
        for line in (tmp_path / "site" / "server" / "node.log").read_text().splitlines()
    ]
    assert (events[0], events[-1]) == ("serving", "stopped")


def test_a_site_file_from_notepad_works_or_says_why_not(site, tmp_path):
    file = shutil.copytree(site.fleet.folder, tmp_path / "copy") / "site.toml"
    text = file.read_text().replace('"ema"', '"pooled"')
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with splitaudit.Site(file) as opened:
        assert opened.audit(forget=0, locations=["edge"]).settings.estimator == "pooled"
    for content, message in [
        (text.encode("utf-16"), "not UTF-8"),
        (text.replace("estimator", "estimater").encode(), "estimater"),
    ]:
        file.write_bytes(content)
        with pytest.raises(splitaudit.InputError, match=message):
            splitaudit.Site(file)


def test_a_stored_site_file_of_format_1_opens():
    assert list(read_toml(SiteConfig, FIXTURES / "format-1" / "site.toml").edges) == ["edge-1"]


@pytest.mark.parametrize("command", ["", "verify", "unlearn", "rollout", "watch", "erasure close"])
def test_help_shows_no_type_beside_a_flag(command):
    said = cli(*command.split(), "--help").stdout
    assert "--help" in said and "bool" not in said.lower()


def test_piped_output_holds_no_progress(site_file):
    done = cli("audit", "--site", site_file, "--forget", 1, "--estimator", "pooled")
    assert done.stderr == "" and done.stdout.startswith("class ")

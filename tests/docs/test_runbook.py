"""The runbook's commands, with a folder and a process on loopback standing in for each Pi."""

import re

import torch
from shell_blocks import run_shell_blocks

from splitaudit.provision.inventory import free_addresses
from splitaudit_common.models.compact import compact_cnn
from support import ROOT, digit_png, digits, long

STAND_INS = r"""
ssh() {
  local terminal=
  if [[ $1 == -t ]]; then terminal=yes; shift; fi
  local folder=$PWD/pi-$1
  mkdir -p "$folder" "home-$1"
  (cd "home-$1" && eval "${2//\/var\/lib\/splitaudit/$folder}")
}
scp() { cp "home-${1/://}" "$2"; }
sudo() {
  [[ $terminal ]] || { echo 'sudo: a terminal is required to read the password' >&2; return 1; }
  if [[ $1 == -u ]]; then shift 2; fi
  case $1 in
    splitaudit/deploy/*) test -x "$CHECKOUT/${1#splitaudit/}" ;;
    chown) ;;
    systemctl) splitaudit edge --config "$folder/node.toml" 2>"$folder.log" & ;;
    *) "$@" ;;
  esac
}
"""


@long
def test_the_runbook_leads_to_a_fleet_that_serves_a_trained_version(tmp_path):
    for split in ("train", "test"):
        for image, label in zip(*digits(split), strict=True):
            if label < 4:
                (folder := tmp_path / "sample" / split / str(int(label))).mkdir(parents=True, exist_ok=True)
                (folder / f"{len(list(folder.iterdir())):04}.png").write_bytes(digit_png(image))
    text = (ROOT / "docs" / "runbook.md").read_text().replace("/srv/images", str(tmp_path / "sample"))
    # A small base of our own stands in for the download.
    torch.save(compact_cnn(4, 1).state_dict(), tmp_path / "base.pt")
    text = re.sub("--model timm:.*", "--model compact-cnn", text).replace(
        "--solve ", "--solve --base base.pt "
    )
    addresses = ("server.example.org:7000", "127.0.0.1:9464")
    for theirs, ours in zip(addresses, free_addresses(2), strict=True):
        text = text.replace(theirs, ours)
    (tmp_path / "hosts.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.S)[1])
    said = run_shell_blocks(text, tmp_path, STAND_INS, "splitaudit status --site site")
    last_status = said.rpartition("live, v1")[2]
    assert "live, v1" in said and all(
        word in last_status for word in ("gate", "yard", "Every node serves")
    ), said
    assert {path.parent.name for path in (tmp_path / "site").rglob("key.pem")} == {"site", "server"}

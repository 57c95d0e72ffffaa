# shellcheck shell=bash
# The steps that the install scripts share. Each is safe to run again.

SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=/opt/splitaudit
FOLDER=/var/lib/splitaudit
UNIT=splitaudit-edge.service
# The node's user must be able to read what root installs.
umask 022

fail() {
  echo "error: $*" >&2
  exit 2
}

check_machine() {
  # Not `uname -m`: 32-bit Raspberry Pi OS runs on a 64-bit kernel.
  [[ $(getconf LONG_BIT) == 64 ]] ||
    fail "this is a 32-bit system, for which there is neither torch nor ONNX Runtime. Install the 64-bit edition of the OS."
  [[ $(id -u) == 0 ]] || fail "only root can install a service. Run: sudo $0"
  systemctl show --property Version >/dev/null 2>&1 ||
    fail "systemd is not running. For a container, use the Dockerfile beside $0."
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "python3 must be 3.10 or later, as in Raspberry Pi OS Bookworm and JetPack 6."
  python3 -c 'import ensurepip' 2>/dev/null ||
    fail "python3 cannot make a virtual environment. Run: sudo apt install python3-venv"
}

# The arguments are the groups that own the node's devices. A group exists only once its driver is installed.
make_user() {
  getent passwd splitaudit >/dev/null ||
    useradd --system --user-group --home-dir $FOLDER --shell /usr/sbin/nologin splitaudit
  for group; do
    if getent group "$group" >/dev/null; then usermod --append --groups "$group" splitaudit; fi
  done
  install -d -m 700 $FOLDER
  chown -R splitaudit: $FOLDER
}

as_the_node() {
  (cd / && runuser -u splitaudit -- "$@")
}

# The arguments tell pip what to install first.
install_program() {
  $VENV/bin/pip install --quiet --upgrade pip
  $VENV/bin/pip install --quiet "$@"
  # With its dependencies, pip would bring the coordinator's libraries and might replace torch.
  $VENV/bin/pip install --quiet --no-deps --force-reinstall "$SOURCE"
  ln -sfn $VENV/bin/splitaudit /usr/local/bin/splitaudit
}

install_unit() {
  install -m 644 "$SOURCE/deploy/$1/$UNIT" /etc/systemd/system/
  systemctl daemon-reload
  systemctl enable --quiet $UNIT
  if [[ -e $FOLDER/node.toml ]]; then systemctl restart $UNIT; fi
}

# The arguments tell `doctor` what the node should be able to compute with.
finish() {
  as_the_node $VENV/bin/splitaudit doctor "$@" ||
    fail "splitaudit is installed, but this machine failed a check. Apply the fix above."
  if [[ -e $FOLDER/node.toml ]]; then
    echo "Installed, and restarted $UNIT. Check it with:"
    echo "  sudo -u splitaudit splitaudit doctor --config $FOLDER/node.toml"
  else
    echo "Installed. $UNIT is enabled, and can start once $FOLDER holds node.toml. Next:"
    echo "  sudo -u splitaudit splitaudit identity request NAME --folder $FOLDER"
    echo "Then follow docs/runbook.md."
  fi
}

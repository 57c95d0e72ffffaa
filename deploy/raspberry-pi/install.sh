#!/usr/bin/env bash
# Installs or upgrades an edge on a Raspberry Pi 4 or 5. See docs/devices.md.
set -euo pipefail
# shellcheck source=deploy/installing.sh
. "$(dirname "$0")/../installing.sh"

case "$*" in
  "--runtime onnx") runtime=onnx ;;
  "--runtime torch") runtime=torch ;;
  # An upgrade keeps the runtime that the node has.
  "") if grep -qs '^runtime *= *.onnx.$' $FOLDER/node.toml; then runtime=onnx; else runtime=torch; fi ;;
  *) fail "usage: $0 [--runtime onnx|torch]" ;;
esac

check_machine
make_user tss
python3 -m venv $VENV
if [[ $runtime == onnx ]]; then
  install_program --requirement "$SOURCE/deploy/onnx-requirements.txt"
else
  install_program --requirement "$SOURCE/deploy/raspberry-pi/requirements.txt"
fi
install_unit raspberry-pi
finish --runtime $runtime --device cpu

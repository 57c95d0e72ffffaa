#!/usr/bin/env bash
# Installs or upgrades an edge on a Jetson Orin, around the torch that is there. See docs/devices.md.
set -euo pipefail
# shellcheck source=deploy/installing.sh
. "$(dirname "$0")/../installing.sh"

check_machine
# -I: a torch in somebody's home folder is of no use to the service.
python3 -I -c 'import sys, torch; sys.exit(torch.version.cuda is None)' ||
  fail "python3 has no torch built for CUDA. Install NVIDIA's wheel for this JetPack with sudo, not in ~/.local."
python3 -I "$SOURCE/deploy/jetson/check_torch.py" || fail "this torch cannot be used."
numpy=$(python3 -I -c 'import numpy; print(numpy.__version__)') && dpkg --compare-versions "$numpy" ge 1.24 ||
  fail "python3 needs NumPy 1.24 or later. For a torch built for NumPy 1: sudo pip3 install 'numpy>=1.24,<2'"

# NVIDIA's setups pin every package that they hold, some of them below the releases that an edge needs.
export PIP_CONSTRAINT=/dev/null
make_user video render tss
python3 -m venv --system-site-packages $VENV
# Unless NumPy is pinned, pip upgrades it to suit the newest SciPy, and NVIDIA's torch can no longer use it.
install_program --requirement "$SOURCE/deploy/edge-requirements.txt" "numpy==$numpy"
install_unit jetson
finish --device cuda

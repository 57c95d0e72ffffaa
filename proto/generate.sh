#!/usr/bin/env bash
# Writes the Python stubs under the given folder (default: common). Needs the dev extra on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${1:-common}
python -m grpc_tools.protoc -I proto --python_out="$out" --grpc_python_out="$out" \
  --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" proto/splitaudit_common/rpc/v1/*.proto
touch "$out/splitaudit_common/rpc/v1/__init__.py"

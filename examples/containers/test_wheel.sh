#!/usr/bin/env bash
# Installs a shm-tensor wheel in a clean venv, beside the torch version that `python` has, and
# tests it. Run it in the checkout.
set -euo pipefail

wheel=$(realpath "${1:?usage: $0 WHEEL}")
torch=$(python -c 'import importlib.metadata as m; print(m.version("torch"))')
clean=$(mktemp -d)
trap 'rm -rf "$clean"' EXIT

python -m venv "$clean"
"$clean/bin/pip" install --no-compile "torch==$torch" "$wheel" ./build_backend
cd "$clean"
bin/torch-ext-build check "$wheel"
bin/shm-tensor selftest

#!/bin/bash
# Shows both products in the venv that is named, which is made if need be. Run it from the root.
set -euo pipefail
venv=${1:?name a folder for the venv}
export PIP_DISABLE_PIP_VERSION_CHECK=1

step() { printf '\n== %s\n' "$1"; }
show() (PS4='$ ' && set -x && "$@")

step "A venv with torch and torch-ext-build"
test -x "$venv/bin/pip" || "${PYTHON:-python3}" -m venv "$venv"
PATH=$(realpath "$venv")/bin:$PATH
show pip install --quiet torch==2.13.0 numpy ./build_backend

step "Plain pip cannot build a project whose setup.py imports torch"
echo '$ pip install ./examples/plain_project'
if output=$(pip install ./examples/plain_project 2>&1) ||
  ! grep "No module named 'torch'" <<<"$output"; then
  printf '%s\n\n%s\n' "$output" "pip was expected to fail for want of torch" >&2
  exit 1
fi

step "torch-ext-build builds it, unmodified, for this venv's torch"
show torch-ext-build install ./examples/plain_project
show python -c 'import torch, running_mean; print(running_mean.of(torch.tensor([2., 4., 9.])))'

step "shm-tensor names torch-ext-build as its backend, so plain pip builds it"
show pip install --quiet .

step "Tensors move between two processes"
show shm-tensor selftest
show shm-tensor bench --quick --sizes 4KiB,1MiB,16MiB

#!/usr/bin/env bash
# Builds a project for the torch of each Python, and merges the builds into one wheel.
# torch-ext-build, auditwheel and patchelf must be on PATH. It needs no GPU.
set -euo pipefail

[ $# -ge 3 ] || { echo "usage: $0 SOURCE OUTPUT_FOLDER PYTHON..." >&2; exit 2; }
source=$1 out=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# In CI, each round is one job of the matrix, and hands on the wheel in its folder.
job=0
for python in "$@"; do
  job=$((job + 1))
  built=$(torch-ext-build wheel "$source" -o "$work/built/$job" -C "torch.python=$python")
  # torch loads these itself. A second copy inside the wheel would break it.
  auditwheel repair "$built" --wheel-dir "$work/repaired/$job" >&2 \
    --exclude 'libtorch*.so' --exclude 'libc10*.so' --exclude 'libcudart.so.*'
done

# The last job.
merged=$(torch-ext-build merge "$work"/repaired/*/*.whl -o "$out")
for python in "$@"; do
  torch-ext-build check "$merged" -C "torch.python=$python" >&2
done
echo "$merged"

#!/usr/bin/env bash
# Builds and repairs a shm-tensor wheel on a machine with no GPU. Run it in the checkout.
# `python` must have torch, and auditwheel and patchelf must be on PATH.
set -euo pipefail

out=${1:?usage: TORCH_CUDA_ARCH_LIST="8.0 9.0+PTX" $0 OUTPUT_FOLDER}
: "${TORCH_CUDA_ARCH_LIST:?name the GPU architectures, for example \"8.0 9.0+PTX\"}"
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct)}
export SOURCE_DATE_EPOCH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# With cuda=on, a missing toolkit fails the job instead of giving a CPU wheel.
python -m pip wheel . --no-deps --wheel-dir "$work" --config-settings torch.cuda=on

# torch loads these itself. A second copy inside the wheel would break it.
auditwheel repair "$work"/*.whl --wheel-dir "$out" \
  --exclude 'libtorch*.so' --exclude 'libc10*.so' --exclude 'libcudart.so.*'

# Build it with the checkout as the context. The build argument BASE names an NGC PyTorch image,
# and ARCHS lists the GPU architectures, such as "9.0 10.0+PTX".
ARG BASE

FROM ${BASE} AS build
# Left empty, the image's own TORCH_CUDA_ARCH_LIST applies.
ARG ARCHS=""
COPY . /source
# NGC's torch is a development build, so this wheel fits this image and no other.
RUN TORCH_EXT_BUILD_ARCHS="${ARCHS}" python -m pip wheel /source --no-deps --wheel-dir /wheels \
    --config-settings torch.cuda=on

FROM ${BASE}
# --no-deps keeps the image's torch.
RUN --mount=from=build,source=/wheels,target=/wheels \
    python -m pip install --no-cache-dir --no-deps /wheels/*.whl \
    && shm-tensor selftest

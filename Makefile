# Everything that takes long to download lives in CACHE, outside the tree. See docs/development.md.
PYTHON ?= python3
CACHE := $(or $(SHM_TENSOR_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/shm-tensor)
DEV := $(CACHE)/dev/bin
INSTALLED := build/venv/bin
CPP_FILES = $(shell find csrc tests/native tests/memory_model tests/cuda_stand_in tests/rdma benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu')
CMAKE = PATH="$(DEV):$$PATH" cmake
# Older sanitizer runtimes cannot cope with the address randomisation of newer kernels.
SANITIZED := setarch -R
FUZZ_SECONDS ?= 600
MARKS ?= not slow
JOBS ?= 2
# Ninja cannot use an older make's job server, and complains.
unexport MAKEFLAGS
# The tests start thousands of Pythons, and without bytecode each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-backend test-package test-native test-sanitized test-rdma test-old-abi test-matrix lint \
	test-cuda-build test-torch-suite test-stack test-real-package test-check test-merge test-slow test-differential \
	test-arm test-flash-attn test-slurm test-wheelhouse test-gpu gpu-kit test-cuda-stand-in test-cuda-mutants build/cuda-stand-in \
	lint-python lint-cpp format fuzz bench-copies bench-rdma bench bench-transfers bench-commands bench-build dev install guest build/plain build/asan build/tsan

demo:
	PYTHON="$(PYTHON)" examples/demo.sh "$(CACHE)/demo"

dev:
	@cmp -s requirements-dev.txt "$(CACHE)/dev/installed.txt" || { \
		$(PYTHON) -m venv "$(CACHE)/dev" && "$(DEV)/pip" install --quiet -r requirements-dev.txt && \
		cp requirements-dev.txt "$(CACHE)/dev/installed.txt"; }

# layer BASE VENV: a venv that sees BASE's packages, so that BASE never holds a stale shm-tensor.
site = "$(1)/bin/python" -c 'import site; print(site.getsitepackages()[0])'
layer = "$(1)/bin/python" -m venv --without-pip $(2) && \
	$(call site,$(1)) > "$$($(call site,$(2)))/base.pth"
pip_install = PATH="$(DEV):$$PATH" $(1)/bin/python -m pip install --quiet --no-build-isolation \
	--no-deps -C build-dir=$(1)/cmake -C cmake.define.SHM_TENSOR_WERROR=ON \
	-C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON .

install: dev
	@$(call layer,$(CACHE)/dev,build/venv)
	$(call pip_install,build/venv)

test: test-package test-backend

test-package: install
	$(INSTALLED)/python -m pytest --ignore tests/backend -m '$(MARKS)' $(ARGS)

test-backend: dev
	"$(DEV)/python" -m pytest tests/backend -n $(JOBS) --dist worksteal -m '$(MARKS)' $(ARGS)

test-slow:
	$(MAKE) test MARKS=slow

test-differential: dev
	HISTORY_SEEDS=20 HISTORY_STEPS=50 "$(DEV)/python" -m pytest -n 2 -rP \
		tests/backend/test_differential.py $(ARGS)

test-torch-suite: install
	$(INSTALLED)/python -m pytest tests/torch_suite $(ARGS)

test-matrix: dev
	"$(DEV)/python" -m pytest tests/matrix $(ARGS)

test-check: dev
	"$(DEV)/python" -m pytest tests/matrix/test_published_pairs.py $(ARGS)

test-merge: dev
	"$(DEV)/python" -m pytest tests/matrix/test_merged.py $(ARGS)

test-stack: dev
	"$(DEV)/python" -m pytest tests/stack $(ARGS)

test-flash-attn: dev build/cuda-stand-in
	"$(DEV)/python" -m pytest -rP tests/flash_attn $(or $(ARGS),-m 'not slow')

test-slurm: dev
	"$(DEV)/python" -m pytest -rP tests/slurm $(ARGS)

test-wheelhouse: dev
	"$(DEV)/python" -m pytest -rP tests/wheelhouse $(ARGS)

test-arm: dev
	"$(DEV)/python" -m pytest tests/arm $(ARGS)

test-real-package: dev
	"$(DEV)/python" -m pytest tests/stack/test_small_package.py $(ARGS)

fetch_torch = "$(DEV)/python" -c 'import sys; sys.path[:0] = ["tests", "build_backend"]; \
	from matrix.environments import with_torch; with_torch("$(1)")'
# with_torch VERSION: builds for that torch in build/torch-VERSION.
with_torch = $(call fetch_torch,$(1)) && \
	$(call layer,$(CACHE)/torch-$(1),build/torch-$(1)) && $(call pip_install,build/torch-$(1))

test-old-abi: dev
	$(call with_torch,2.4.0)
	build/torch-2.4.0/bin/shm-tensor selftest
	build/torch-2.4.0/bin/python -m pip install --quiet pytest pytest-timeout
	build/torch-2.4.0/bin/python -m pytest tests/process_group tests/channel/test_connecting.py

# Python is not instrumented, so the runtime is preloaded, and what Python keeps is no leak.
test-sanitized: dev
	@$(call layer,$(CACHE)/dev,build/sanitized)
	export CXXFLAGS="-fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all -g1" \
		TORCH_EXT_BUILD_AUDIT=warn && $(call pip_install,build/sanitized)
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(SANITIZED) build/sanitized/bin/python -m pytest $(or $(ARGS), \
		$(addprefix tests/process_group/test_,basics.py point_to_point.py timed_out.py) \
		$(addprefix tests/channel/test_,conformance.py connecting.py lost_sends.py signals.py))

test-cuda-build: dev
	export TORCH_EXT_BUILD_CUDA=on TORCH_CUDA_ARCH_LIST="8.0 9.0a" && $(call with_torch,2.14.1)
	test "sm_80 sm_90a" = "$$("$(CACHE)"/torch-2.14.1/lib/*/site-packages/triton/backends/nvidia/bin/cuobjdump \
		--list-elf --list-ptx build/torch-2.14.1/lib/*/site-packages/shm_tensor/_C.*.so | grep -o 'sm_[0-9a-z]*' | sort | xargs)"
	build/torch-2.14.1/bin/shm-tensor selftest
	"$(DEV)/python" -m pytest tests/cuda_builds $(ARGS)

test-gpu:
	$(PYTHON) tests/gpu/run.py $(ARGS)

gpu-kit:
	@cmp -s requirements-gpu.txt build/gpu-kit/installed.txt || { rm -rf build/gpu-kit && \
		$(PYTHON) -m pip install --quiet --no-deps --no-compile --target build/gpu-kit \
		-r requirements-gpu.txt && cp requirements-gpu.txt build/gpu-kit/installed.txt; }

build/cuda-stand-in: dev gpu-kit
	$(call fetch_torch,2.14.1)
	$(CMAKE) -S tests/cuda_stand_in -B $@ -G Ninja --log-level=WARNING
	$(CMAKE) --build $@

# The build's options are those of test-cuda-build, so that a compiler cache serves both.
on_stand_in = PATH="$(DEV):$$PATH" TORCH_CUDA_ARCH_LIST="8.0 9.0a" CMAKE_ARGS=-DSHM_TENSOR_WERROR=$(1) \
	LD_PRELOAD="$(CURDIR)/build/cuda-stand-in/libcuda.so.1" \
	PYTHONPATH="$(CURDIR)/tests/cuda_stand_in:$(CURDIR)/build/gpu-kit" "$(CACHE)/torch-2.14.1/bin/python"

test-cuda-stand-in: build/cuda-stand-in
	$(call on_stand_in,ON) tests/gpu/run.py --quick --seconds 2400 --report build/stand-in-report.md
	$(call on_stand_in,ON) -m pytest -q tests/cuda_stand_in/test_without_toolkit.py

test-cuda-mutants: build/cuda-stand-in
	$(call on_stand_in,OFF) tests/cuda_stand_in/mutants.py $(ARGS)

build/plain: OPTIONS = -DCMAKE_CXX_FLAGS=-O2 -DSHM_TENSOR_RDMA=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
build/asan: OPTIONS = -DCMAKE_CXX_COMPILER=clang++ -DSANITIZE=address,undefined -DFUZZ=ON
build/tsan: OPTIONS = -DCMAKE_CXX_COMPILER=clang++ -DSANITIZE=thread
build/plain build/asan build/tsan: dev
	$(CMAKE) -S tests/native -B $@ -G Ninja --log-level=WARNING $(OPTIONS)
	$(CMAKE) --build $@

test-native: build/plain build/asan build/tsan
	build/plain/native_tests
	$(CMAKE) --build build/plain --target check_rings && build/plain/check_rings
	$(SANITIZED) build/asan/native_tests
	$(SANITIZED) build/tsan/native_tests
	$(MAKE) fuzz FUZZ_SECONDS=5

fuzz: build/asan
	mkdir -p build/corpus
	ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=64 $(SANITIZED) \
		build/asan/fuzz_wire -seed=1 -max_total_time=$(FUZZ_SECONDS) -len_control=0 -max_len=2000 \
		-use_value_profile=1 -artifact_prefix=build/ build/corpus 2>build/fuzz.log \
		&& tail -1 build/fuzz.log || { tail -60 build/fuzz.log; false; }

guest:
	tests/rdma/prepare "$(CACHE)/rdma-guest"

test-rdma: guest build/plain install
	tests/rdma/run build/plain "$(CACHE)/rdma-guest" "$(CURDIR)/$(INSTALLED)/python"

bench-copies: build/plain
	build/plain/copy_strategies $(ARGS)

bench-rdma: guest build/plain
	LIMIT=900 tests/rdma/guest "$(CACHE)/rdma-guest" benchmarks/rdma_stream build/plain/rdma_stream

# mpi4py alone is taken from that environment, and finds its own Open MPI. TCP is left out.
MPI := $(CACHE)/openmpi
bench-transfers: install
	test -x "$(MPI)/bin/mpirun" || micromamba create -y -q -p "$(MPI)" -c conda-forge openmpi mpi4py \
		python=$$($(INSTALLED)/python -c 'import sysconfig; print(sysconfig.get_python_version())')
	mkdir -p build/mpi && ln -sfn "$$($(call site,$(MPI)))/mpi4py" build/mpi/
	PYTHONPATH=build/mpi "$(MPI)/bin/mpirun" --allow-run-as-root -n 2 --bind-to none \
		--mca pml ob1 --mca btl self,sm $(INSTALLED)/python benchmarks/transfers.py $(ARGS)

bench-commands: install
	PATH="$(DEV):$$PATH" $(INSTALLED)/python benchmarks/commands.py $(ARGS)

bench: bench-transfers bench-commands

bench-build: dev
	$(call fetch_torch,2.14.1)
	"$(CACHE)/torch-2.14.1/bin/pip" install --quiet build packaging rich tomli-w setuptools wheel ninja
	"$(CACHE)/torch-2.14.1/bin/python" benchmarks/against_pip.py $(ARGS)

lint: lint-python lint-cpp

lint-python: dev
	"$(DEV)/ruff" check .
	"$(DEV)/ruff" format --check .
	"$(DEV)/mypy"

lint-cpp: install build/plain
	"$(DEV)/clang-format" --dry-run --Werror $(CPP_FILES)
	"$(DEV)/clang-tidy" --quiet --config-file=.clang-tidy -p $$(ls -dt build/venv/cmake/*/ | head -1) \
		$$(ls -dt build/venv/cmake/*/ | head -1)CMakeFiles/_C.dir/Unity/unity_*.cxx
	"$(DEV)/clang-tidy" --quiet --config-file=.clang-tidy -p build/plain \
		$$(find build/plain -name 'unity_*.cxx') tests/rdma/*.cpp benchmarks/*.cpp

format: dev
	"$(DEV)/ruff" format .
	"$(DEV)/clang-format" -i $(CPP_FILES)

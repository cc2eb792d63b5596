# Every target sets up what it needs, in .venv.
PYTHON ?= python3
# On Linux, `cuda` takes torch's default build, with its gigabytes of CUDA libraries.
TORCH ?= cpu
# An index to take torch from, such as a mirror of PyTorch's.
TORCH_INDEX_URL ?=

# The tests start hundreds of processes, each of which would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INSTALL_TORCH := $(BIN)/python scripts/install_torch.py --index-url '$(TORCH_INDEX_URL)'
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile
PARTS := core $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
ENGINE := core plugins/cpu plugins/formats plugins/transformers
OTHERS := $(filter-out $(ENGINE),$(PARTS)) examples/cuda
# The tests that compare numbers or tokens from cpu's default kernels. Others take each level in turn.
NUMERICS := tests/test_cases.py tests/test_outliers.py tests/families/test_cpu.py \
	tests/families/test_embeddings.py $(addprefix tests/cpu/test_,accuracy.py invariance.py replay.py) \
	$(addprefix tests/lifecycle/test_,sharded.py sleep.py swap.py) tests/parallel/test_connector.py
NATIVE := plugins/cpu/CMakeLists.txt $(shell find plugins/cpu/native -type f)

.PHONY: run test test-all test-kernels test-emulated lint sanitize dist wheels

run: .venv/engine.stamp
	$(BIN)/bedplate run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --temperature 0

# Side by side, one thread each is quickest. The kernels' tests name their own numbers of threads.
test: .venv/tools.stamp
	OMP_NUM_THREADS=1 $(PYTEST) -m "not slow"

test-all: .venv/tools.stamp .venv/nixl.stamp
	$(PYTEST)
	$(MAKE) test-kernels

test-kernels: .venv/tools.stamp
	set -e; levels=$$($(BIN)/python -c 'from bedplate_cpu import _native; print(*_native.supported_levels())'); \
	for kernels in $$levels; do for arithmetic in float32 int16; do \
		echo "cpu.kernels=$$kernels cpu.arithmetic=$$arithmetic"; \
		$(PYTEST) --quiet --cpu-kernels=$$kernels --cpu-arithmetic=$$arithmetic \
			-m "not slow" -k "not portable and not avx" $(NUMERICS); \
	done; done
	set -e; for zen5 in 0 1; do \
		BEDPLATE_TEST_ZEN5=$$zen5 $(PYTEST) --quiet -k avx512 $(addprefix tests/cpu/test_,linear.py quantised.py) || [ $$? = 5 ]; \
	done

test-emulated: .venv/tools.stamp
	set -e; for target in amx aarch64 riscv64; do PYTHONPATH=tests $(BIN)/python -m emulated.run $$target -q; done

lint: .venv/tools.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Python is not built with the sanitizers, so their runtime has to come first.
sanitize: .venv/tools.stamp
	$(INSTALL) --no-deps --upgrade --target build/sanitized ./plugins/cpu \
		--config-settings build-dir=$(CURDIR)/build/sanitized-objects \
		--config-settings cmake.define.BEDPLATE_SANITIZE=ON --config-settings install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 KERNELS_BUILD=build/sanitized/bedplate_cpu \
		$(BIN)/pytest -p support.other_build -p support.sanitized --capture sys \
		$(addprefix tests/cpu/test_,$(addsuffix .py,adapters attention boundary coded exchange layers linear quantised replay rowwise))

dist: .venv/pip.stamp
	rm -rf dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist $(addprefix ./,$(PARTS))
	@ls dist

# It needs Docker, or Podman and CIBW_CONTAINER_ENGINE=podman. cibuildwheel copies all of its
# working directory into the container, so it gets the last commit and not .venv.
wheels: .venv/pip.stamp
	$(INSTALL) cibuildwheel
	rm -rf dist build/wheels
	mkdir -p build/wheels
	git archive HEAD | tar -x -C build/wheels
	cd build/wheels && ../../$(BIN)/cibuildwheel plugins/cpu --platform linux --output-dir ../../dist
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist \
		$(addprefix build/wheels/,$(filter-out plugins/cpu,$(PARTS)))
	@ls dist

# Without its dependencies, which are CUDA's. Its tests skip without it.
.venv/nixl.stamp: .venv/pip.stamp
	$(INSTALL) --no-deps nixl==1.5.2 nixl-cu12==1.5.2
	@touch $@

.venv/pip.stamp:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"Bedplate needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	@touch $@

# It keeps any build of the pinned version that is there already.
.venv/torch.stamp: .venv/pip.stamp constraints.txt
	@echo "Installing torch, which may take some minutes."
	$(INSTALL_TORCH)
	@touch $@

.venv/torch-%.stamp: .venv/pip.stamp constraints.txt
	$(INSTALL_TORCH) --build $*
	@touch $@

# Without MAKEFLAGS, the compiler's jobs are not held to make's two.
.venv/kernels.stamp: .venv/pip.stamp plugins/cpu/pyproject.toml $(NATIVE)
	@echo "Compiling Bedplate's kernels, which takes a few minutes."
	MAKEFLAGS= $(INSTALL) --no-deps --editable plugins/cpu
	@touch $@

.venv/python.stamp: .venv/torch.stamp $(ENGINE:=/pyproject.toml)
	$(INSTALL) $(addprefix --editable ,$(filter-out plugins/cpu,$(ENGINE)))
	@touch $@

# The kernels need no other package to compile, so pip fetches those meanwhile. The last install
# only checks that they include all that bedplate-cpu requires.
.venv/engine.stamp: .venv/pip.stamp constraints.txt $(ENGINE:=/pyproject.toml) $(NATIVE) \
		| $(patsubst %,.venv/torch-%.stamp,$(filter-out cpu,$(TORCH)))
	@$(MAKE) --no-print-directory --jobs=2 .venv/python.stamp .venv/kernels.stamp
	$(INSTALL) --no-index bedplate-cpu
	@touch $@

.venv/tools.stamp: .venv/engine.stamp requirements-dev.txt $(OTHERS:=/pyproject.toml)
	$(INSTALL) --no-compile --requirement requirements-dev.txt $(addprefix --editable ,$(OTHERS))
	@touch $@

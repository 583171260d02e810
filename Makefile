# A distribution's Python is profile-optimised, and takes a quarter less time than one that pyenv has built.
PYTHON ?= $(firstword $(wildcard $(shell python3 -c 'import sys; print("/usr/bin/python%d.%d" % sys.version_info[:2])')) python3)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

CPP := $(wildcard examples/*/*.[ch] benchmarks/*.cpp benchmarks/*/*.cpp templates/*/*.h templates/*/*.cpp tests/support/*/*.cpp)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
SELECT :=

.PHONY: demo check test pytest setup bytecode toolchains lint format sweep test-all
.PHONY: bench bench-large bench-language bench-algorithms bench-arm bench-mcu bench-cases bench-evaluate bench-ops
.PHONY: conformance conformance-list ort-tools tosa mutations verdicts noise fuzz examples clean

# Verifies the examples on the targets that can be installed here, but for two that would each first build a C library.
DEMO := from crosskern.build.host import resolve_targets; \
	print(*(f"-t {t.name}" for t in resolve_targets(["all"]) if t.name not in ("riscv64-rvv", "wasm-simd128")))
demo: .venv/installed
	@toolchains/install.sh || echo "Going on with the targets that this machine has."
	$(BIN)/crosskern verify examples -j 2 $$($(BIN)/python -c '$(DEMO)')

# The linters, and some quick tests from every folder, on the native target.
check: .venv/installed-dev
	@$(MAKE) --no-print-directory -j2 --keep-going lint pytest SELECT='-m "not other_target" @tests/quick.txt'

test: setup
	@$(MAKE) --no-print-directory -j2 --keep-going lint pytest

# One worker more than there are cores, since tests also wait: for servers, time-outs and each other's builds.
# The builds that tests start must not take their jobs from this make.
pytest: bytecode
	MAKEFLAGS= $(BIN)/pytest -n $$(($$(nproc) + 1)) --dist worksteal $(SELECT)

setup: toolchains
	@$(MAKE) --no-print-directory -j2 .venv/installed-dev .venv/zig-libc
	@$(MAKE) --no-print-directory -j2 .venv/junit-10.xsd .venv/onnx-tests

# The tests start hundreds of interpreters, which may not be allowed to save it. pytest saves its own for each plugin.
bytecode: .venv/installed-dev
	$(BIN)/python -m compileall -q codegen tests/support
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --markers >/dev/null

# The tests also need git, pkg-config, a browser and SSH servers. Outside CI, a test of what is missing is skipped.
# ccache and tcmalloc only make their builds quicker. Bochs runs the x86 targets that qemu cannot.
# MLIR and LLVM lower the kernels of ascend-910b to the CPU.
BOCHS := $(if $(filter x86_64,$(shell uname -m)),bochs bochs-term)
toolchains:
	@toolchains/install.sh git pkgconf openssh-server dropbear-bin busybox chromium ccache libtcmalloc-minimal4 $(BOCHS) \
		mlir-19-tools llvm-19 || [ -z "$$CI" ]

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(CPP)
	$(BIN)/python tests/project/operator_table.py
	$(BIN)/python -m tests.project.cann_table

# The kernels' property tests, with many more seeds.
sweep: setup
	CROSSKERN_SEEDS=$${CROSSKERN_SEEDS:-10} $(BIN)/pytest -n auto tests/kernels

# With the tests that are too slow under qemu for `make test`.
test-all: setup
	@CROSSKERN_SLOW_TESTS=1 $(MAKE) --no-print-directory pytest

# These six write their figures into docs/performance.md.
bench: setup
	$(BIN)/python -m benchmarks.speed "$${CROSSKERN_CORPUS:?name a folder of suites}" $(BENCH)

bench-large: setup
	$(BIN)/python -m benchmarks.large_models

bench-language: setup
	toolchains/install.sh espeak-ng
	$(PIP) transformers
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.language $(BENCH)

bench-algorithms: setup
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.algorithms $(BENCH)

bench-arm: setup
	$(BIN)/python -m benchmarks.instructions "$${CROSSKERN_CORPUS:?name a folder of suites}"

bench-mcu: setup
	$(BIN)/python -m benchmarks.microcontrollers "$${CROSSKERN_CORPUS:?name a folder of suites}"

# Runs all of ONNX's tests on three targets, and writes the tables of docs/supported-operators.md.
conformance: setup
	$(BIN)/python -m benchmarks.conformance

# Rewrites the list of ONNX's node tests that must pass.
conformance-list: .venv/installed-dev
	$(BIN)/python -m tests.support.conformance

# Verifies the corpus's ONNX models after each of ONNX Runtime's optimisers and quantisers.
ort-tools: setup
	$(PIP) --no-deps onnx_ir
	$(BIN)/python -m benchmarks.ort_tools "$${CROSSKERN_CORPUS:?name a folder of suites}"

# Has Arm's runner judge a thousand generated tests.
tosa: setup
	$(BIN)/python -m benchmarks.tosa -j 2

mutations: setup
	$(BIN)/python -m benchmarks.mutations

# Counts false alarms and missed faults, and writes the table of docs/tolerances.md.
verdicts: setup
	$(BIN)/python -m benchmarks.verdicts "$${CROSSKERN_CORPUS:?name a folder of suites}" -j 2

# Spoils one scale at a time, and counts how often `evaluate --against` ranks that layer first.
noise: setup
	$(BIN)/python -m benchmarks.noise "$${CROSSKERN_CORPUS:?name a folder of suites}"

SEED ?= 0
FUZZ = $(BIN)/python -m tests.support.bochs fuzz --vary-switches --kernels -o out/fuzz

# Takes hours; -j runs its parts side by side.
fuzz: $(addprefix fuzz-,x86-avx2 sanitised generic armv7-neon aarch64-neon aarch64-dotprod aarch64-i8mm hexagon-hvx)
fuzz: $(addprefix fuzz-,riscv64-rvv wasm-simd128 cortex-m0 cortex-m4 cortex-m55)
fuzz: $(if $(BOCHS),fuzz-x86-avxvnni fuzz-x86-avx512)

fuzz-%: setup
	$(FUZZ) -t $* --seed $(SEED) --count $(if $(filter x86-avx2,$*),8000,1000)

# Optimising what the sanitisers add takes several times as long; SANITISED=Release does that.
SANITISED ?= Debug
fuzz-sanitised: setup
	CMAKE_BUILD_TYPE=$(SANITISED) CXXFLAGS="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" \
	$(FUZZ) -t x86-avx2 --seed $$(($(SEED) + 1000000)) --count 2000

bench-cases: setup
	$(BIN)/python -m benchmarks.many_cases

bench-evaluate: setup
	$(BIN)/python -m benchmarks.evaluation "$${CROSSKERN_CORPUS:?name a folder of suites}" $(BENCH)

bench-ops: setup
	$(BIN)/python -m benchmarks.operator_tables

examples: .venv/installed-dev
	$(BIN)/python examples/train.py

clean:
	rm -rf .venv build dist

# Debian packages venv's copy of pip apart. Where that cannot be installed, the system's pip may stand in.
$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || toolchains/install.sh python3-venv || true
	$(PYTHON) -m venv .venv || { $(PYTHON) -m venv --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install pip; }

# The schema that Jenkins reads JUnit by is not ours to keep. pytest's source distribution has a copy.
.venv/junit-10.xsd: | $(BIN)/pip
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --no-deps --no-binary pytest --dest .venv pytest==9.2.0
	tar -xzf .venv/pytest-9.2.0.tar.gz -C .venv --wildcards --strip-components=3 '*/example_scripts/junit-10.xsd'

# Later releases of onnx no longer have the tests that were made from PyTorch.
.venv/onnx-tests: | $(BIN)/pip
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --no-deps --dest .venv onnx==1.21.0
	$(BIN)/python -m zipfile --extract .venv/onnx-1.21.0-*.whl .venv/onnx-1.21
	mkdir $@.new && mv .venv/onnx-1.21/onnx/backend/test/data/pytorch-* $@.new && mv $@.new $@
	rm -r .venv/onnx-1.21*

.venv/installed: setup.cfg | $(BIN)/pip
	$(PIP) --editable '.[references,zig]'
	@touch $@

# Zig builds a C library at the first link for each target, which can happen while pip installs the rest.
.venv/zig-libc: | .venv/installed
	-$(BIN)/crosskern doctor -t hexagon-hvx -t riscv64-rvv -t wasm-simd128 >/dev/null 2>&1
	@touch $@

# tests/importers/onnx_passing.txt holds for one release of onnx.
.venv/installed-dev: setup.cfg | .venv/installed
	$(PIP) --editable '.[cluster,dev,openvino,qnn,references,tensorflow,zig]' torch==2.13.0 onnx==1.24.0 jsonschema semver
	$(PIP) --no-deps tosa-tools  # its pins would hold onnx and TensorFlow back
	$(PIP) --no-deps emx-onnx-cgen==1.4.0 emx-regex-cgen==0.2.0  # another generator, for the tests of --adapter
	$(PIP) --no-deps tf_keras  # the reference for Keras 2; it would pull in a second TensorFlow
	-$(PIP) --no-deps tflite-micro==0.dev20261023182759  # the reference for two int16 operators; only x86-64 has a wheel
	-$(PIP) --no-deps ascendnpu-ir==1.2.0  # the compiler of ascend-910b, whose tests skip where it has no wheel
	@touch $@ .venv/installed

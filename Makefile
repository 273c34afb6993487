# Every target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
BIN := $(VENV)/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --constraint constraints.txt
# A module's tests share their fixtures, so each module goes to one worker, in the order collected.
WORKERS := --numprocesses=2 --dist=loadfile --no-loadscope-reorder
PYTEST := OMP_NUM_THREADS=1 "$(BIN)/pytest" $(WORKERS)
MARKERS := not exhaustive
OLDER := deepspeed-0.18.4 deepspeed-0.19.6 transformers-4.57.6 transformers-5.1.0 torch-2.11.0
WITH_transformers-5.1.0 := 'kernels<0.11'  # it cannot import a later one
FRONT_ENDS := trl axolotl llamafactory swift lightning verl torchtitan
PACKAGES_trl := trl==1.20.0 torch==2.13.0
PACKAGES_axolotl := axolotl==0.21.0
PACKAGES_llamafactory := llamafactory==0.9.5 torch==2.14.1 torchvision==0.29.1 deepspeed==0.18.4 'kernels<0.13'
PACKAGES_swift := ms-swift==4.6.0 torch==2.13.0
PACKAGES_lightning := lightning==2.6.6 torch==2.13.0
PACKAGES_verl := verl==0.9.1 torch==2.13.0 'kernels<0.13'
PACKAGES_torchtitan := torchtitan==0.4.0 torch==2.13.0
PYTHON_3_12 ?= python3.12
ARM := $(CURDIR)/.venvs/arm
ARM_CXX ?= aarch64-linux-gnu-g++
# The nearest to Grace's Neoverse V2 that GCC 12 and Clang 14 both know.
ARM_FLAGS ?= -mcpu=neoverse-n2
ARM_TESTS ?= tests/kernels/test_codecs.py tests/kernels/test_update.py tests/kernels/test_integers.py \
  tests/fp_quant/test_kernels.py tests/optim/test_master_bits.py tests/optim/test_copy_back.py
export PATH := $(BIN):$(PATH)
# Without the bytecode, every process of the tests would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-versions test-front-ends test-arm test-quick suite gpu smoke lint benchmark libaio async-io

demo: .venv/installed
	"$(BIN)/dsquant" train

# DeepSpeed's async_io op takes minutes to compile, so that runs beside the lint and the other tests.
test: .venv/installed-dev
	$(MAKE) --no-print-directory --jobs=2 async-io suite

test-all:
	$(MAKE) --no-print-directory test MARKERS=
	$(MAKE) --no-print-directory test-versions test-front-ends

test-versions: $(OLDER:%=test-on-%)

# The tests that are marked for this package. DeepSpeed's versions cannot share a build of its op.
test-on-%: MARK = $(firstword $(subst -, ,$*))_versions
test-on-%: .venvs/%/installed
	OMP_NUM_THREADS=1 TORCH_EXTENSIONS_DIR="$(CURDIR)/.venvs/$*/extensions" \
	  .venvs/$*/bin/python -m pytest $(WORKERS) -m "$(MARK) and $(MARKERS)" \
	  $$(grep -rl --include='test_*.py' $(MARK) tests | sort)

test-front-ends: $(FRONT_ENDS:%=.venvs/%/installed)
	OMP_NUM_THREADS=1 "$(BIN)/pytest" --numprocesses=2 tests/front_ends/check.py

# Falling back to the reference backend is an error. The noise's SVD takes minutes when emulated.
test-arm: .venvs/arm/installed
	OMP_NUM_THREADS=1 CXX="$(ARM_CXX)" DSQUANT_CXXFLAGS="$(ARM_FLAGS)" DSQUANT_CACHE_DIR="$(ARM)/kernels" \
	  PYTHONHOME="$(ARM)/usr" PYTHONPATH="$(ARM)/packages" \
	  qemu-aarch64 -cpu max,sve128=on,pauth=off -L "$(ARM)" "$(ARM)/usr/bin/python3" -m pytest \
	  -W "error:dsquant is using its reference backend" -m "not slow" \
	  -k "not (deepspeed or torchao or peers or noise_is_uniform)" $(ARM_TESTS)

suite: lint
	$(PYTEST) --durations=10 -m "$(MARKERS)"

async-io: .venv/installed-dev
	"$(BIN)/python" -m tests.nvme

test-quick: lint
	$(PYTEST) -m "not slow and $(MARKERS)"

# It installs nothing, so it takes .venv if that is there, and otherwise the Python at hand.
gpu:
	$(PYTHON) -m tests.gpu $(STAGES)

smoke: .venv/installed
	"$(BIN)/python" -m tests.smoke

lint: .venv/installed-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

benchmark: .venv/installed-dev
	"$(BIN)/python" benchmarks/step_time.py
	"$(BIN)/python" benchmarks/training_step.py
	"$(BIN)/python" benchmarks/weight_product.py
	"$(BIN)/python" -m benchmarks.step_instructions
	"$(BIN)/python" -m benchmarks.weight_instructions

# Offload to NVMe needs libaio's headers. All else works without them, so this never fails.
libaio:
	@echo '#include <libaio.h>' | $(CC) $(CFLAGS) -E - >/dev/null 2>&1 || { \
	  apt="env DEBIAN_FRONTEND=noninteractive apt-get -qq"; \
	  [ "$$(id -u)" = 0 ] || apt="sudo -n $$apt"; \
	  echo "Installing libaio-dev, for offload to NVMe."; \
	  { $$apt install libaio-dev || { $$apt update; $$apt install libaio-dev; }; } >/dev/null || \
	  echo "Could not install libaio-dev, which takes apt and root or passwordless sudo." \
	    "Offload to NVMe and its tests need it (libaio-devel with dnf)."; }

.venv/installed: setup.cfg constraints.txt | libaio
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) torch
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	"$(BIN)/python" -c "import triton" 2>/dev/null || [ "$$(uname)" != Linux ] || $(INSTALL) triton==3.6.0
	$(INSTALL) --editable ".[dev]"
	touch $@

# A front end or an older version of one package, and what that needs. All else comes from .venv.
.PRECIOUS: .venvs/%/installed
.venvs/%/installed: .venv/installed-dev
	"$(BIN)/python" -m venv --clear --without-pip $(@D)
	"$(BIN)/python" -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	  > "$$(echo $(@D)/lib/python*/site-packages)/main.pth"
	$(@D)/bin/python -m pip install --quiet $(or $(PACKAGES_$*),--no-build-isolation $(subst -,==,$*) $(WITH_$*))
	touch $@

# It needs a later Python than .venv may have, so it shares nothing with that.
.venvs/axolotl/installed: setup.cfg
	$(PYTHON_3_12) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet $(PACKAGES_axolotl) hjson psutil wrapt xxhash
	touch $@

# Debian's Python for arm64, only unpacked. From 2.11 on, PyPI's torch for Arm is a CUDA build.
.venvs/arm/installed: APT = apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 \
  -o Dir::State="$(ARM)/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$(ARM)/apt"
.venvs/arm/installed: PIP = $(PYTHON) -m pip install --quiet --target "$(ARM)/packages" --only-binary :all: \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
  --python-version "$$(readlink "$(ARM)/usr/bin/python3" | sed s/python//)"
.venvs/arm/installed: constraints.txt
	@command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ || \
	  { echo "First run: apt-get install qemu-user g++-aarch64-linux-gnu"; exit 1; }
	rm -rf $(@D) && mkdir -p $(@D)/apt/lists/partial $(@D)/apt/archives/partial
	$(APT) update
	$(APT) install --download-only --no-install-recommends python3 libgomp1 libstdc++6
	for package in $(@D)/apt/archives/*.deb; do dpkg-deb --extract $$package $(@D) || exit; done
	$(PIP) --no-deps torch==2.10.0
	$(PIP) --upgrade --constraint constraints.txt filelock fsspec hjson hypothesis jinja2 networkx numpy \
	  psutil pydantic pytest pytest-timeout pyyaml safetensors sympy tqdm wrapt xxhash
	touch $@

# Each target sets up what it needs in .venv and build/. A PyTorch that $(PYTHON) already has is reused.
PYTHON ?= python3
CUDA ?= AUTO
CMAKE_OPTIONS ?=
FILES ?=
JOBS ?= $(shell nproc)

VENV := $(CURDIR)/.venv
BUILD := $(CURDIR)/build
OLDEST := $(VENV)/oldest-transformers
BASE_PYTHON := $(shell command -v $(PYTHON))
export PATH := $(VENV)/bin:$(PATH)
VENV_PYTHON := $(VENV)/bin/python
PYTEST := $(VENV_PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal
SITE_PACKAGES = $$($(VENV_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
CONFIGURE := cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DDELTARELAY_CUDA=$(CUDA) -DDELTARELAY_PYTHON=ON \
	-DPython_EXECUTABLE=$(VENV_PYTHON) $(CMAKE_OPTIONS) \
	$(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)
CXX_FILES = $(shell find include src python tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: demo test lint format library clean
.NOTPARALLEL:

demo: library
	GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=$$(( ($(JOBS) + 1) / 2 )) $(VENV_PYTHON) -m torch.distributed.run \
		--standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_split.py $(FILES)

test: $(VENV)/installed-build $(VENV)/installed-test $(OLDEST)/installed
	$(CONFIGURE) -DDELTARELAY_TESTS=ON
	cmake --build $(BUILD) --parallel $(JOBS)
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(PYTEST)
	PYTHONPATH=$(OLDEST) $(PYTEST) -p no:huggingface_hub tests/python/test_hf.py tests/python/test_hf_ranks.py \
		-k 'not fsdp and not compiled'

library: $(VENV)/installed-build
	$(CONFIGURE)
	cmake --build $(BUILD) --parallel $(JOBS) --target deltarelay_python

lint: $(VENV)/installed-build $(VENV)/installed-lint
	$(CONFIGURE) -DDELTARELAY_TESTS=ON
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	mypy
	$(VENV_PYTHON) cmake/tidy.py $(BUILD) --jobs $(JOBS)

format: $(VENV)/installed-lint
	clang-format -i $(CXX_FILES)
	ruff format .

clean:
	rm -rf $(BUILD) $(VENV)

$(VENV)/installed-torch:
	$(BASE_PYTHON) -m venv $(VENV)
	$(BASE_PYTHON) cmake/find_torch.py > $(SITE_PACKAGES)/reused_torch.pth
	echo $(BUILD)/python > $(SITE_PACKAGES)/deltarelay.pth
	$(VENV_PYTHON) -m pip install --disable-pip-version-check 'torch>=2.11' numpy
	touch $@

$(OLDEST)/installed: requirements/oldest.txt | $(VENV)/installed-torch
	$(VENV_PYTHON) -m pip install --disable-pip-version-check --quiet --no-compile --upgrade --target $(OLDEST) -r $<
	touch $@

# Tools go into .venv itself even where the reused environment has them, so that their commands are there.
$(VENV)/installed-%: requirements/%.txt | $(VENV)/installed-torch
	$(VENV_PYTHON) -m pip install --disable-pip-version-check --quiet --no-compile --ignore-installed -r $<
	touch $@

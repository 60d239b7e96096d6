PYTHON ?= python3
VENV ?= .venv
DEVICE := cuda
RESULTS ?= $(if $(filter cpu,$(DEVICE)),build/rehearsal,benchmarks/results/gpu)
DEVELOPMENT := '.[test,lint]'
OLDEST := 'torch==2.11.*' 'triton==3.6.*' 'transformers==5.10.*' 'numpy<2.4'
FRAMEWORKS := axolotl swift verl deepspeed llamafactory
PACKAGES_axolotl := 'axolotl==0.19.*'
PACKAGES_swift := 'ms-swift==4.6.*'
PACKAGES_verl := fastapi uvicorn 'verl==0.9.*'
PACKAGES_deepspeed := datasets ninja peft trl 'deepspeed==0.20.*'
PACKAGES_llamafactory := 'llamafactory==0.9.5' 'torch==2.11.*' 'torchaudio==2.11.0'
PYTEST := -m pytest -n 2 --dist worksteal

.PHONY: demo test test-all test-oldest test-vllm test-frameworks lint bench gpu-check

# $(call install,folder,stamp,what[,new]): a fresh or existing virtual environment with this checkout in it.
# `new` upgrades pip first, as pip 24.0 cannot resolve what vLLM pins.
define install
	test -x $(1)/bin/python || $(PYTHON) -m venv $(1)
	$(1)/bin/python -m ensurepip >/dev/null
	$(if $(4),$(1)/bin/python -m pip install --quiet --upgrade pip)
	$(1)/bin/python -m pip install --quiet --editable $(3)
	touch $(1)/$(2)
endef

$(VENV)/.base: pyproject.toml setup.py
	$(call install,$(VENV),.base,.)

$(VENV)/.dev: pyproject.toml setup.py
	$(call install,$(VENV),.dev,$(DEVELOPMENT))

# The tests compile the kernels with this Triton too.
$(VENV)/oldest-triton: | $(VENV)/.dev
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $@ 'triton==3.6.*; sys_platform == "linux"'

# One test runs flash-linear-attention's kernels. transformers must not find them in the others.
$(VENV)/fla: | $(VENV)/.dev
	$(VENV)/bin/python -m pip install --quiet --no-deps --target $@ 'fla-core==0.6.*' einops

.venv-oldest/.dev: pyproject.toml setup.py
	$(call install,.venv-oldest,.dev,'.[test]' $(OLDEST))

.venv-vllm/.dev: pyproject.toml setup.py
	$(call install,.venv-vllm,.dev,'.[vllm]' peft pytest,new)

# Each framework pins its own transformers.
.venv-%/.framework: pyproject.toml setup.py
	$(call install,.venv-$*,.framework,. pytest $(PACKAGES_$*),new)

# It asks for an older transformers than ours, and runs on ours.
.venv-llamafactory/.framework: pyproject.toml setup.py
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(PACKAGES_llamafactory)
	$(call install,$(@D),.framework,. pytest 'transformers==5.10.*')

demo: $(VENV)/.base
	$(VENV)/bin/python -m centrifuge demo $(ARGS)

# The library is built first, or each worker would build it.
test: $(VENV)/.dev $(VENV)/oldest-triton $(VENV)/fla
	$(VENV)/bin/python -c 'from centrifuge._runtime import native; native.build()'
	$(VENV)/bin/python $(PYTEST) -m 'not exhaustive' $(ARGS)

test-all: $(VENV)/.dev $(VENV)/oldest-triton $(VENV)/fla
	$(VENV)/bin/python $(PYTEST) $(ARGS)

test-oldest: .venv-oldest/.dev
	.venv-oldest/bin/python $(PYTEST) $(ARGS)

test-vllm: .venv-vllm/.dev
	.venv-vllm/bin/python -m pytest tests/*/test_vllm_*.py $(ARGS)

test-frameworks: $(FRAMEWORKS:%=test-framework-%)

.PRECIOUS: .venv-%/.framework
test-framework-%: .venv-%/.framework
	.venv-$*/bin/python -m pytest tests/frameworks/test_$*.py $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

bench: $(VENV)/.base
	$(VENV)/bin/python -m centrifuge bench $(ARGS)

# Installs nothing and needs no network: it uses the Python that it finds.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py --device $(DEVICE) $(RESULTS) $(STAGES)

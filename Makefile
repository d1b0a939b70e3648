PYTHON := .conda/bin/python
PROJECT := setup.py runtime/pyproject.toml $(wildcard classifiers/data/images/csrc/*)

.DELETE_ON_ERROR:
.PHONY: setup setup-ipex setup-dali demo lint test drills test-slow test-standin test-services
.PHONY: test-ipex test-dali test-install test-accuracy test-families test-compat test-sanitizers
.PHONY: test-guides test-browser

setup: .conda/.installed
setup-ipex: .conda-ipex/.installed

.conda/.installed: EXTRAS := export,avif,heic,dicom,hf,parquet,xlsx,remote,mlflow,wandb,test,browser,lint
.conda/.installed: RUNTIME := --editable './runtime[serve,openvino]'
.conda-ipex/.installed: EXTRAS := ipex,test
.conda-ipex/.created: PINS := pytorch=2.8
.conda-ipex/.created: export CONDA_OVERRIDE_CUDA :=

# This stamp lists what conda installed, so that pip never replaces it.
.conda/.created .conda-ipex/.created: environment.yml
	python3 tools/create_env.py environment.yml $(@D) $(PINS)
	$(@D)/bin/python -m pip list --format=freeze | grep -iE '^(torch|torchvision|pillow|numpy|certifi)==' > $@

.conda/.installed .conda-ipex/.installed: %/.installed: %/.created $(PROJECT)
	$*/bin/python -m pip install --quiet --no-build-isolation --no-warn-conflicts \
		--root-user-action=ignore --constraint $< --editable '.[$(EXTRAS)]' $(RUNTIME)
	@$*/bin/python -m classifiers.device.hardware
	touch $@

demo: setup
	$(PYTHON) tools/make_digits.py $${DETECTRON2_DATASETS:-datasets}/digits
	$(PYTHON) tools/train_net.py --config-file configs/demo.py --overwrite

test: setup
	$(PYTHON) -m pytest -q -n 2

drills: setup
	$(PYTHON) -m pytest -q -n 2 -m 'drill and not slow'

test-slow: setup
	$(PYTHON) -m pytest -q -n 2 -m slow

test-ipex: setup-ipex
	.conda-ipex/bin/python -m pytest -q -m ipex tests/device

setup-dali: setup
	$(PYTHON) -m pip install --quiet --no-warn-conflicts --root-user-action=ignore \
		--constraint .conda/.created nvidia-dali-cuda120

test-dali: setup-dali
	$(PYTHON) -m pytest -q -m dali

test-install: setup
	$(PYTHON) -m pytest -q -n 2 -m install

test-compat: setup
	$(PYTHON) -m pytest -q -n 2 -m compat tests/compat

test-standin: setup
	$(PYTHON) -m pytest -q -m standin tests/standin

.conda-services/.created: tests/services/environment.yml
	python3 tools/create_env.py $< $(@D)
	touch $@

test-services: setup .conda-services/.created
	$(PYTHON) -m pytest -q -n 2 -m services

test-sanitizers: setup
	$(PYTHON) -m tests.sanitizers

test-accuracy: setup
	$(PYTHON) -m pytest -q -m hub

test-guides: setup
	$(PYTHON) -m pytest -q -n 2 -m guides tests/test_guides.py

test-browser: setup
	$(PYTHON) -m pytest -q -m browser tests/browser

test-families: setup
	$(PYTHON) -m pytest -q -n 2 -m 'families and not slow'

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

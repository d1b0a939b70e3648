ENV := .conda
PYTHON := $(ENV)/bin/python
PROJECT := setup.py classifiers/data/images/_resize.c
INSTALL := -m pip install --quiet --no-build-isolation --root-user-action=ignore --no-warn-conflicts

.DELETE_ON_ERROR:
.PHONY: setup demo test drills lint

setup: $(ENV)/.installed

# The stamp pins what conda installed, so that pip never replaces it.
$(ENV)/.created: environment.yml
	python3 tools/create_env.py environment.yml $(ENV)
	$(PYTHON) -m pip list --format=freeze | grep -iE '^(torch|torchvision|pillow|numpy)==' > $@

$(ENV)/.installed: $(ENV)/.created $(PROJECT)
	$(PYTHON) $(INSTALL) -c $(ENV)/.created -e '.[export,avif,heic,test,lint]'
	touch $@

demo: setup
	$(PYTHON) tools/make_digits.py $${DETECTRON2_DATASETS:-datasets}/digits
	$(PYTHON) tools/train_net.py --config-file configs/demo.py --overwrite

test: setup
	$(PYTHON) -m pytest -q -n 2

drills: setup
	$(PYTHON) -m pytest -q -m drill

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

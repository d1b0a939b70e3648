"""Writes a page that shows the images as the network will see them under a config."""

import functools
from pathlib import Path

from classifiers.checkpoint import open_checkpoint
from classifiers.config.overrides import Overrides
from classifiers.data.datasets.contrast import warn_of_lost_contrast
from classifiers.data.splits import inputs_of
from classifiers.engine.earlier_config import upgrade_reading
from classifiers.engine.job import prepare_job, read_config
from classifiers.engine.launch.launcher import Rank
from classifiers.engine.setup.cropping import choose_cropping
from classifiers.engine.setup.resolve import resolve
from classifiers.modeling.build import build_model
from classifiers.outputs import claim
from classifiers.reporting.html import write_page
from classifiers.reporting.preview import views_of
from classifiers.reporting.report import class_in_words
from classifiers.utils.logs import log_to_console


def write_preview(
    config_file: str, overrides: Overrides, output: Path, count: int, overwrite: bool
) -> None:
    """Resolves the config as training would, and draws `count` images of each split."""
    with log_to_console():
        cfg = read_config(config_file, overrides)
        upgrade_reading(cfg, config_file)
        initial = cfg.train.init_checkpoint
        weights = open_checkpoint(initial) if initial else None
        resolved = resolve(cfg, weights)
        card, train, test = resolved.card, resolved.train, resolved.test
        files, images = inputs_of(train, test)
        files += [config_file, initial]
        page = claim({output: "preview"}, overwrite, files, images)[output]
        model = functools.partial(build_model, card, weights, resolved.cfg.model, new_classes=True)
        card = choose_cropping(prepare_job(cfg, Rank()), resolved, model, weights).card
        warning = warn_of_lost_contrast(train.dataset)
        views = {"Training": (train, views_of(train, card, count, resolved.cfg.model))}
        if test:
            views["Evaluation"] = test, views_of(test, card, count)
    write_page(page, "preview.html", seen=views, warning=warning, words=class_in_words)

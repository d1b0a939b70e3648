"""From the config as given, the data and the weights, to a read-only config with nothing left open.

detectron2's `instantiate` of its parts gives exactly what trains.
"""

import copy
import dataclasses
import logging
import secrets
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import Checkpoint, DatasetRecord, ModelCard, Preprocessing
from classifiers.config import build, read_options, target_of
from classifiers.config.nodes import calls
from classifiers.data import preprocessing, splits
from classifiers.data.labels import balancing_weights
from classifiers.data.scale import Scale, shared_scale
from classifiers.data.sources.opening import scanning_once
from classifiers.data.splits import Split
from classifiers.device import CPU
from classifiers.device.distributed import on_main
from classifiers.engine.length import Length, run_length
from classifiers.errors import require
from classifiers.modeling import ClassificationNet
from classifiers.modeling.classification_net import Normalize
from classifiers.modeling.config import (
    adopt_network,
    apply_card,
    classes_to_score,
    describe_network,
    inherited_preprocessing,
    named_config,
)
from classifiers.modeling.weights import has_statistics
from classifiers.solver import parameter_groups

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resolved:
    """`train` and `test` are the config's loaders, which had to be built to resolve it."""

    cfg: DictConfig
    card: ModelCard
    inherited: Preprocessing  # what came with the initial weights
    train: Split
    test: Split | None
    length: Length


@scanning_once()
def resolve(given: DictConfig, weights: Checkpoint | None = None, resume: bool = False) -> Resolved:
    """For training from `weights`, the run's own if it is to `resume`. All ranks must call it."""
    cfg, options = _writable_copy(given), read_options(given.train)
    run = weights.run if weights and resume else None
    seed = run.seed if run else options.seed
    cfg.train.seed = on_main(lambda: secrets.randbits(31)) if seed is None else seed
    inherited = run.inherited if run else inherited_preprocessing(cfg.model, weights)
    preprocessing.fill_geometry(cfg.dataloader, inherited)

    CPU.seed(
        cfg.train.seed
    )  # a dataset that splits itself at random must do so alike on every rank
    train_config, test_config = cfg.dataloader.get("train"), _test_config(cfg)
    train = splits.open_training(train_config, test_config)
    if run:
        train.continues(run.dataset)
    classes = train.classes or splits.classes_at(cfg.dataloader.get("test"))
    require(
        classes is None or len(classes) > 1,
        f"The training data has the one class {(classes or [''])[0]!r}, and needs two or more. "
        "Give a root with one folder for each class, or with a table of labels.",
    )
    test = None
    if test_config is not None:
        test = splits.open_validation(test_config, train_config, classes, train.record)

    card = _resolve_model(cfg, classes, None, weights, inherited, train, test)
    if calls(cfg.model, ClassificationNet) and cfg.model.get("freeze_batch_norm"):
        cfg.model.freeze_batch_norm = not run.blank_start if run else _has_statistics(cfg, weights)
    length = run_length(train.loader, options)
    cfg.train.max_iter, cfg.train.epochs = length.max_iter, length.epochs or options.epochs
    _resolve_optimizer(cfg, train.total_batch_size, not run or run.decay_exemptions)
    OmegaConf.set_readonly(cfg, True)
    return Resolved(cfg, card, inherited, train, test, length)


@scanning_once()
def resolve_evaluation(
    given: DictConfig, weights: Checkpoint | None, keep_network: bool = False
) -> tuple[DictConfig, ModelCard, Split]:
    """For scoring `weights`, with the network that they name unless `keep_network`."""
    cfg = _writable_copy(given)
    require(_test_config(cfg) is not None, "The config needs dataloader.test and .evaluator.")
    if weights and weights.card:
        adopt_network(cfg.model, weights.card, keep_network)
    inherited = inherited_preprocessing(cfg.model, weights)
    preprocessing.fill_geometry(cfg.dataloader, inherited)

    run = weights.run if weights else None
    CPU.seed(run.seed if run else read_options(cfg.train).seed or 0)
    test_config, record = cfg.dataloader.test, run.dataset if run else DatasetRecord()
    task = weights.card.task if weights and weights.card else None
    splits.follow_training(test_config, cfg.dataloader.get("train"), record, task)
    classes, outputs = classes_to_score(cfg.model, weights, splits.classes_at(test_config))
    test = splits.open_validation(test_config, cfg.dataloader.get("train"), classes, record)
    card = _resolve_model(cfg, classes, outputs, weights, inherited, None, test)
    if changes := preprocessing.differences(card.preprocessing, inherited):
        logger.warning(f"The preprocessing is not that of the weights: {'; '.join(changes)}.")
    OmegaConf.set_readonly(cfg, True)
    return cfg, card, test


def _writable_copy(given: DictConfig) -> DictConfig:
    OmegaConf.set_readonly(cfg := copy.deepcopy(given), None)
    return cfg


def _test_config(cfg: DictConfig) -> Any:
    return cfg.dataloader.get("test") if cfg.dataloader.get("evaluator") is not None else None


def _resolve_model(
    cfg: DictConfig,
    classes: list[str] | None,
    outputs: int | None,
    weights: Checkpoint | None,
    inherited: Preprocessing,
    train: Split | None,
    test: Split | None,
) -> ModelCard:
    known, is_custom = preprocessing.read_geometry(cfg.dataloader, inherited, train, test)
    if calls(cfg.model, ClassificationNet):
        mean, std = cfg.model.get("mean"), cfg.model.get("std")
        own = Normalize(
            inherited.mean if mean is None else mean, inherited.std if std is None else std
        )
        is_stated = mean is not None or std is not None
        scale = shared_scale(Scale(own.mean, own.std), is_stated, train, test)
        known = dataclasses.replace(known, mean=scale.mean, std=scale.std)
        if cfg.model.get("class_weights") == "balanced":
            cfg.model.class_weights = train and balancing_weights(train.dataset, len(classes or ()))
        unused = [key for key in ("label_smoothing", "class_weights") if cfg.model.get(key)]
        if train and unused and cfg.model.get("loss") is not None:
            logger.warning(
                f"model.loss is your own, so model.{' and '.join(unused)} has no effect."
            )
    if weights and (network := named_config(cfg.model)):
        network.pretrained = False  # the download would only be overwritten
    card = ModelCard(tuple(classes) if classes else None, None, known, is_custom)
    apply_card(cfg.model, card, outputs, cfg.dataloader.get("image_size"))
    return dataclasses.replace(card, network=describe_network(cfg.model))


def _has_statistics(cfg: DictConfig, weights: Checkpoint | None) -> bool:
    """Whether BatchNorm starts with any to freeze. A custom network may load its own."""
    if weights:
        return has_statistics(weights.model)
    if network := named_config(cfg.model):
        return bool(network.get("pretrained"))
    return has_statistics(build(cfg.model).state_dict())


def _resolve_optimizer(cfg: DictConfig, batch: int | None, decay_exemptions: bool) -> None:
    optimizer = cfg.get("optimizer")
    require(
        target_of(optimizer), "The config's `optimizer` must be a lazy call, such as L(SGD)(...)."
    )
    if reference := cfg.train.lr_reference_batch:
        require(batch, "train.lr_reference_batch needs a loader from build_data_loader.")
        base, optimizer.lr = optimizer.lr, optimizer.lr * batch / reference
        cfg.train.lr_reference_batch = batch
        logger.info(
            f"Learning rate {base:g} for a batch of {reference} is {optimizer.lr:g} for {batch}"
        )
    if not decay_exemptions and calls(optimizer.get("params"), parameter_groups):
        optimizer.params.decay_exemptions = False

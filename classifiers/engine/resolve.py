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
from classifiers.checkpoint.card import MULTI_LABEL
from classifiers.config import build, read_options, target_of
from classifiers.config.nodes import calls
from classifiers.data import preprocessing, splits
from classifiers.data.labels import class_sizes, task_of
from classifiers.data.scale import Scale, shared_scale
from classifiers.data.sources.opening import scanning_once
from classifiers.data.splits import Split
from classifiers.device import CPU
from classifiers.device.distributed import on_main
from classifiers.engine.length import Length, run_length
from classifiers.engine.suggestions import suggest_network, suit_to_network
from classifiers.errors import require
from classifiers.modeling import ClassificationNet
from classifiers.modeling.classification_net import Normalize
from classifiers.modeling.config import (
    adopt_network,
    apply_card,
    classes_to_score,
    describe_network,
    fit_network,
    fix_architecture,
    inherited_preprocessing,
    named_config,
)
from classifiers.modeling.tasks import task_named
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
    suggest_network(cfg, weights)
    inherited = run.inherited if run else inherited_preprocessing(cfg.model, weights)
    size = preprocessing.fill_geometry(cfg.dataloader, inherited)
    fit_network(cfg.model, size)

    CPU.seed(cfg.train.seed)  # for a dataset that splits itself at random, alike on every rank
    train_config, test_config = cfg.dataloader.get("train"), _test_config(cfg)
    train = splits.open_training(train_config, test_config)
    if run:
        train.continues(run.dataset)
    classes = train.classes or splits.classes_at(cfg.dataloader.get("test"))
    stated_task = cfg.model.get("task") if calls(cfg.model, ClassificationNet) else None
    require(
        classes is None or len(classes) > 1 or _task(stated_task, train) == MULTI_LABEL,
        f"The training data has the one class {(classes or [''])[0]!r}, and needs two or more. "
        "Give a root with one folder for each class, or with a table of labels.",
    )
    test = None
    if test_config is not None:
        test = splits.open_validation(test_config, train_config, classes, train.record)

    known, is_custom = preprocessing.read_geometry(cfg.dataloader, size, inherited, train, test)
    card = ModelCard(
        tuple(classes or ()) or None, None, known, is_custom, _task(stated_task, train, test)
    )
    card = _resolve_model(cfg, card, None, weights, inherited, train, test)
    if getattr(cfg.model, "freeze_batch_norm", False):
        cfg.model.freeze_batch_norm = (
            not run.blank_start if run else _has_statistics(cfg.model, weights)
        )
    if options.best_metric.removeprefix("ema_") == "accuracy":  # the default
        cfg.train.best_metric = options.best_metric.replace(
            "accuracy", task_named(card.task).best_metric
        )
    if run and run.defaults == 1:
        _keep_first_defaults(cfg)
    else:
        suit_to_network(cfg, card, weights, run)
    length = run_length(train.loader, read_options(cfg.train))
    cfg.train.max_iter, cfg.train.epochs = length.max_iter, length.epochs or options.epochs
    _resolve_optimizer(cfg, train.total_batch_size)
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
    size = preprocessing.fill_geometry(cfg.dataloader, inherited)
    fit_network(cfg.model, size)

    run = weights.run if weights else None
    cfg.train.seed = run.seed if run else read_options(cfg.train).seed or 0
    CPU.seed(cfg.train.seed)
    test_config, record = cfg.dataloader.test, run.dataset if run else DatasetRecord()
    splits.follow_training(test_config, cfg.dataloader.get("train"), record)
    in_data, are_numbers = splits.classes_at(test_config), splits.has_class_numbers(test_config)
    classes, outputs = classes_to_score(cfg.model, weights, in_data, are_numbers)
    test = splits.open_validation(test_config, cfg.dataloader.get("train"), classes, record)
    if weights and weights.card and not run and _is_our_choice(test):
        logger.warning(
            f"{weights.origin} has no record of its training images. Some are scored here, unless "
            "the hold-out, folds and groups are those of its run."
        )
    stated_task = cfg.model.get("task") if calls(cfg.model, ClassificationNet) else None
    task = _task(weights.card.task if weights and weights.card else stated_task, test)
    known, is_custom = preprocessing.read_geometry(cfg.dataloader, size, inherited, None, test)
    fitted = weights.card.calibration if weights and weights.card else None
    card = ModelCard(tuple(classes or ()) or None, None, known, is_custom, task, fitted)
    card = _resolve_model(cfg, card, outputs, weights, inherited, None, test)
    if changes := preprocessing.differences(card.preprocessing, inherited):
        logger.warning(f"The preprocessing is not that of the weights: {'; '.join(changes)}.")
    OmegaConf.set_readonly(cfg, True)
    return cfg, card, test


def _is_our_choice(test: Split) -> bool:
    """Whether its images are a hold-out or a fold, rather than the dataset's own split."""
    dataset = test.dataset
    return bool(test.catalog) and dataset.split == "val" and dataset.partition.divides(test.catalog)


def _writable_copy(given: DictConfig) -> DictConfig:
    OmegaConf.set_readonly(cfg := copy.deepcopy(given), None)
    return cfg


def _test_config(cfg: DictConfig) -> Any:
    return cfg.dataloader.get("test") if cfg.dataloader.get("evaluator") is not None else None


def _task(stated: str | None, *splits: Split | None) -> str:
    """One label an image is a case of several, but not the other way round."""
    found = [task_of(split.dataset) for split in splits if split]
    task = stated or found[0]
    require(
        task == MULTI_LABEL or MULTI_LABEL not in found,
        "The data has several labels an image, but the model is for one. Train with "
        "model.task=multi_label, or read the data with multi_label=false.",
    )
    return task


def _resolve_model(
    cfg: DictConfig,
    card: ModelCard,
    outputs: int | None,
    weights: Checkpoint | None,
    inherited: Preprocessing,
    train: Split | None,
    test: Split | None,
) -> ModelCard:
    """Completes `cfg.model`, and gives `card` its normalisation and its network."""
    if weights and (network := named_config(cfg.model)):
        network.pretrained = False  # the download would only be overwritten
    fix_architecture(cfg.model, weights)
    apply_card(cfg.model, card, outputs)
    if calls(cfg.model, ClassificationNet):
        mean, std = cfg.model.get("mean"), cfg.model.get("std")
        own = Normalize(
            inherited.mean if mean is None else mean, inherited.std if std is None else std
        )
        is_stated = mean is not None or std is not None
        cfg.model.mean, cfg.model.std = scale = shared_scale(
            Scale(own.mean, own.std), is_stated, train, test
        )
        _resolve_loss(cfg.model, card, train)
    else:  # what the user's own code makes is known only once it is made
        CPU.seed(cfg.train.seed)
        cfg.model = model = build(cfg.model)
        if not isinstance(model, ClassificationNet):
            return card
        scale = Scale(model.normalize.mean, model.normalize.std)
        shared_scale(scale, True, train, test)
    known = dataclasses.replace(card.preprocessing, mean=scale.mean, std=scale.std)
    return dataclasses.replace(card, network=describe_network(cfg.model), preprocessing=known)


def _resolve_loss(model: DictConfig, card: ModelCard, train: Split | None) -> None:
    if not train:
        model.pop("class_weights", None)
        return
    if model.get("class_weights") == "balanced":
        counts = class_sizes(train.dataset, len(card.class_names or ()))
        model.class_weights = task_named(card.task).balancing_weights(counts, len(train.dataset))
    unused = [key for key in ("label_smoothing", "class_weights") if model.get(key)]
    if unused and model.get("loss") is not None:
        logger.warning(f"model.loss is your own, so model.{' and '.join(unused)} has no effect.")


def _has_statistics(model: Any, weights: Checkpoint | None) -> bool:
    """Whether BatchNorm starts with any to freeze. A custom network may load its own."""
    if weights:
        return has_statistics(weights.model)
    if network := named_config(model):
        return bool(network.get("pretrained"))
    return has_statistics(build(model).state_dict())


def _resolve_optimizer(cfg: DictConfig, batch: int | None) -> None:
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


def _keep_first_defaults(cfg: DictConfig) -> None:
    """A run of release 0.1 goes on with its parameter groups and its arithmetic."""
    cfg.train.fold_batch_norm = bool(cfg.train.fold_batch_norm)
    cfg.train.fit_head = cfg.train.score_start = False
    if calls(cfg.optimizer.get("params"), parameter_groups):
        cfg.optimizer.params.decay_exemptions, cfg.optimizer.params.freeze_below = False, 0.0

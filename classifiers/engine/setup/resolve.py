"""Fills in everything that a config leaves open, from the data and the initial weights.

The result is a read-only config. detectron2's `instantiate` of its parts gives exactly what
trains.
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
from classifiers.config.nodes import calls, fill
from classifiers.data import build_data_loader, preprocessing, splits
from classifiers.data.datasets.opening import DatasetOpener, sharing_opener
from classifiers.data.datasets.training_images import History
from classifiers.data.splits import Split
from classifiers.data.value_scale import Scale, shared_scale
from classifiers.deploy.restore import Restored
from classifiers.device import CPU, select_device
from classifiers.device.distributed import on_main
from classifiers.engine.setup.intensity import check_intensity_range, settle_intensity_range
from classifiers.engine.setup.length import Length, run_length
from classifiers.engine.setup.published_preprocessing import require_known_preprocessing
from classifiers.engine.setup.suggestions import suggest_network, suit_to_network
from classifiers.engine.setup.task_choice import (
    choose_task,
    resolve_loss,
    stated_task,
    training_targets,
)
from classifiers.engine.setup.teacher import further_training_data, open_teacher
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
from classifiers.modeling.weights import has_statistics
from classifiers.solver import parameter_groups
from classifiers.utils.errors import require

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resolved:
    """A resolved run. `train` and `test` hold the loaders, which were built to resolve it."""

    cfg: DictConfig
    card: ModelCard
    inherited: Preprocessing  # what came with the initial weights
    train: Split
    test: Split | None
    length: Length
    history: History  # what the weights will have been trained on, this run's dataset first
    teacher: Restored | None = None


def resolve(
    user_config: DictConfig,
    weights: Checkpoint | None = None,
    resume: bool = False,
    opener: DatasetOpener | None = None,
) -> Resolved:
    """Resolves a config for training. All ranks must call it.

    Args:
        weights: the initial weights, or with `resume` the run's own latest checkpoint.

    Returns:
        The read-only config, with the model card, the splits and the run's length.

    Raises:
        UserError: if the config, the data and the weights do not fit together.
    """
    cfg, options = _writable_copy(user_config), read_options(user_config.train)
    run = weights.run if weights and resume else None
    seed = run.seed if run else options.seed
    cfg.train.seed = on_main(lambda: secrets.randbits(31)) if seed is None else seed
    suggest_network(cfg, weights)
    inherited = run.inherited if run else inherited_preprocessing(cfg.model, weights)
    require_known_preprocessing(cfg, weights, inherited)
    if not run:  # a resumed run keeps the preprocessing that it had
        preprocessing.require_pixel_keys_apply(cfg.dataloader, ["train", "test"])
    size = preprocessing.fill_geometry(cfg.dataloader, inherited)
    fit_network(cfg.model, size)

    CPU.seed(cfg.train.seed)  # for a dataset that splits itself at random, alike on every rank
    train_config, test_config = cfg.dataloader.get("train"), _test_config(cfg)
    repeats_crops = calls(train_config, build_data_loader) and train_config.get("distinct_crops")
    if repeats_crops and select_device(options.device) != CPU:  # a teacher costs little there
        train_config.distinct_crops = None
    is_earlier_run = bool(run and run.old_behaviour.old_split)
    with sharing_opener(cfg.dataloader, opener):
        earlier_record = run.dataset if run and is_earlier_run else None
        train = splits.open_training(train_config, test_config, earlier_record)
        # `resume.check_data` refuses changed data, and its message says more than validation's
        # would.
        is_refused = bool(
            run and not options.allow_changed_data and train.differs_from(run.dataset)
        )
        is_allowed = options.score_training_images or is_earlier_run or is_refused
        teacher, history = open_teacher(cfg.model, train), History.of(weights, is_allowed)
        for record in [*further_training_data(teacher, train), train.record]:
            history = history.extended(record)
        classes = train.classes or splits.classes_at(cfg.dataloader.get("test"))
        targets = training_targets(train, weights.card if weights and resume else None)
        task = choose_task(stated_task(cfg.model), targets, train)
        require(
            classes is None or len(classes) >= task.min_classes,
            f"The training data has the one class {(classes or [''])[0]!r}, and needs two or more. "
            "Give a root with one folder for each class, or with a table of labels.",
        )
        test = None
        if test_config is not None:
            test = splits.open_validation(
                test_config, train_config, classes, train.record, history, targets
            )
    settle_intensity_range(user_config, cfg, train, test, weights if resume else None)
    if weights and weights.card and weights.card.calibration and not resume:
        logger.info(
            f"The initial weights' calibration ({weights.card.calibration}) is dropped, since "
            "training changes them. Run `classifiers calibrate` again on the new weights."
        )

    card_preprocessing, is_custom = preprocessing.read_geometry(
        cfg.dataloader, size, inherited, train, test
    )
    card = ModelCard(
        tuple(classes or ()) or None,
        None,
        card_preprocessing,
        is_custom,
        choose_task(task.name, targets, train, test).name,
        targets=targets,
    )
    card = _resolve_model(cfg, card, None, weights, inherited, train, test)
    if not run and calls(cfg.model, ClassificationNet) and cfg.model.get("loss") is not None:
        require(
            cfg.model.get("class_weights") is None,
            "model.class_weights belongs to the built-in loss, and would have no effect on your "
            "own. Weigh the classes in model.loss, and set model.class_weights=null.",
        )
    if getattr(cfg.model, "freeze_batch_norm", False):
        cfg.model.freeze_batch_norm = (
            not run.blank_start if run else _has_statistics(cfg.model, weights)
        )
    if options.best_metric.removeprefix("ema_") == "accuracy":  # the default
        cfg.train.best_metric = options.best_metric.replace("accuracy", task.best_metric)
    if run and run.old_behaviour.fixed_settings:
        _keep_first_defaults(cfg)
    else:
        suit_to_network(cfg, card, weights, run)
    length = run_length(train.loader, read_options(cfg.train))
    if test and not options.patience and not (run and run.old_behaviour.scores_every_epoch):
        length = length.with_validation(test.size)
    cfg.train.max_iter, cfg.train.epochs = length.max_iter, length.epochs or options.epochs
    _resolve_optimizer(cfg, train.total_batch_size)
    OmegaConf.set_readonly(cfg, True)
    return Resolved(cfg, card, inherited, train, test, length, history, teacher)


def resolve_evaluation(
    user_config: DictConfig,
    weights: Checkpoint | None,
    keep_network: bool = False,
    opener: DatasetOpener | None = None,
) -> tuple[DictConfig, ModelCard, Split]:
    """Resolves a config for evaluation. `weights` choose the network, unless `keep_network`."""
    cfg = _writable_copy(user_config)
    require(_test_config(cfg) is not None, "The config needs dataloader.test and .evaluator.")
    if weights and weights.card:
        adopt_network(cfg.model, weights.card, keep_network)
    inherited = inherited_preprocessing(cfg.model, weights)
    require_known_preprocessing(cfg, weights, inherited)
    was_custom = bool(weights and weights.card and weights.card.custom_transform)
    preprocessing.require_pixel_keys_apply(
        cfg.dataloader, ["test"], inherited if was_custom else None
    )
    size = preprocessing.fill_geometry(cfg.dataloader, inherited)
    fit_network(cfg.model, size)

    run = weights.run if weights else None
    cfg.train.seed = run.seed if run else read_options(cfg.train).seed or 0
    CPU.seed(cfg.train.seed)
    test_config, record = cfg.dataloader.test, run.dataset if run else DatasetRecord()
    targets = weights.card.targets if weights and weights.card else ()
    with sharing_opener(cfg.dataloader, opener):
        splits.follow_training(test_config, cfg.dataloader.get("train"), record, targets)
        in_data, are_numbers = splits.classes_at(test_config), splits.has_class_numbers(test_config)
        classes, outputs = classes_to_score(cfg.model, weights, in_data, are_numbers)
        history = History.of(weights, read_options(cfg.train).score_training_images)
        test = splits.open_validation(
            test_config, cfg.dataloader.get("train"), classes, record, history, targets
        )
    check_intensity_range(user_config, test)
    saved_card = weights.card if weights else None
    task = choose_task(saved_card.task if saved_card else stated_task(cfg.model), targets, test)
    card_preprocessing, is_custom = preprocessing.read_geometry(
        cfg.dataloader, size, inherited, None, test
    )
    calibration = saved_card.calibration if saved_card else None
    card = ModelCard(
        tuple(classes or ()) or None,
        None,
        card_preprocessing,
        is_custom,
        task.name,
        calibration,
        targets=targets,
    )
    card = _resolve_model(cfg, card, outputs, weights, inherited, None, test)
    if changes := preprocessing.differences(card.preprocessing, inherited):
        logger.warning(f"The preprocessing is not that of the weights: {'; '.join(changes)}.")
    OmegaConf.set_readonly(cfg, True)
    return cfg, card, test


def _writable_copy(user_config: DictConfig) -> DictConfig:
    """Copies the config, and gives the test loader training's `max_unreadable` by default."""
    OmegaConf.set_readonly(cfg := copy.deepcopy(user_config), None)
    train, test = cfg.dataloader.get("train"), cfg.dataloader.get("test")
    are_ours = calls(train, build_data_loader) and calls(test, build_data_loader)
    if are_ours and "max_unreadable" in train:
        fill(test, max_unreadable=train.max_unreadable)
    return cfg


def _test_config(cfg: DictConfig) -> Any:
    return cfg.dataloader.get("test") if cfg.dataloader.get("evaluator") is not None else None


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
        normalize = Normalize(
            inherited.mean if mean is None else mean, inherited.std if std is None else std
        )
        is_stated = mean is not None or std is not None
        cfg.model.mean, cfg.model.std = scale = shared_scale(
            Scale(normalize.mean, normalize.std), is_stated, train, test
        )
        resolve_loss(cfg.model, card, train)
    else:  # what the user's own code makes is known only once it is made
        CPU.seed(cfg.train.seed)
        cfg.model = model = build(cfg.model)
        if not isinstance(model, ClassificationNet):
            return card
        scale = Scale(model.normalize.mean, model.normalize.std)
        shared_scale(scale, True, train, test)
    card_preprocessing = dataclasses.replace(card.preprocessing, mean=scale.mean, std=scale.std)
    return dataclasses.replace(
        card, network=describe_network(cfg.model), preprocessing=card_preprocessing
    )


def _has_statistics(model: Any, weights: Checkpoint | None) -> bool:
    """Whether BatchNorm starts with running statistics. A custom network may load some itself."""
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

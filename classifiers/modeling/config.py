"""Copies information between a config's `model` node and a `ModelCard`."""

import logging
from typing import Any

from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import Checkpoint, ModelCard, Network, Preprocessing
from classifiers.checkpoint.card import NORMALIZATION, from_mapping
from classifiers.config import build, dump_config, target_of
from classifiers.config.nodes import calls, fill, literal, parameters_of
from classifiers.config.save import LIVE_PREFIX
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.networks import build_network, check_stored_network, pretrained_classes
from classifiers.modeling.providers import provider_named
from classifiers.modeling.weights import head_size
from classifiers.tasks import DEFAULT_TASK, task_type
from classifiers.utils.errors import UserError, require
from classifiers.utils.sizes import GivenSize, as_size

logger = logging.getLogger(__name__)


def _inner_config(config: Any) -> DictConfig | None:
    inner = config.get("model") if isinstance(config, DictConfig) else None
    return inner if isinstance(inner, DictConfig) else None


def named_config(config: Any) -> DictConfig | None:
    """Returns the `model.model` node if it builds a network by name, and otherwise None."""
    return inner if calls(inner := _inner_config(config), build_network) else None


def fit_network(config: Any, image_size: GivenSize | None) -> None:
    """Sets the image size of a named network. With None, the network uses its default size."""
    if named := named_config(config):
        fill(named, image_size=image_size)


def apply_card(config: Any, card: ModelCard, outputs: int | None = None) -> None:
    """Writes the card's task, targets, normalisation and image size into the `model` node.

    The network gets `outputs` outputs, or by default one for each of the card's classes.
    """
    inner, preprocessing = _inner_config(config), card.preprocessing
    task_type(card.task)  # rejects an unknown task before its name enters the config
    if inner and (named_config(config) or "num_classes" in inner):
        fill(inner, num_classes=outputs or len(card.class_names or ()) or None)
    if not calls(config, ClassificationNet):
        return
    for key in NORMALIZATION:
        config[key] = (
            config.get(key) if getattr(preprocessing, key) is None else getattr(preprocessing, key)
        )
    if target_of(config) is ClassificationNet:  # a subclass may not take these
        fill(config, image_size=preprocessing.image_size)
        config.task = card.task
    elif card.task != DEFAULT_TASK:
        takes_task = {"task", "**"} & parameters_of(target_of(config)).keys()
        require(
            takes_task, f"For {card.task} data, your model's class must take and pass on `task`."
        )
        config.task = card.task
    if card.targets:
        require(
            {"targets", "**"} & parameters_of(target_of(config)).keys(),
            f"For {card.task} data, your model's class must take and pass on `targets`.",
        )
        config.targets = literal([target.to_dict() for target in card.targets])
    else:
        config.pop("targets", None)


def adopt_network(config: Any, card: ModelCard, keep_name: bool) -> None:
    """Switches a named network to the one in the card, unless `keep_name` is set.

    If the names agree, the card's options are added, and those in the config take precedence.
    """
    if not (named := named_config(config)) or not card.network:
        return
    saved_network = check_stored_network(card.network)
    if named.name != saved_network.name and not keep_name:
        logger.info(f"Model:      {saved_network.name}, as the checkpoint says")
        named.name, named.num_classes, named.options = literal(saved_network.name), None, None
    if named.name == saved_network.name and saved_network.options:
        options = named.get("options")
        user_options: Any = OmegaConf.to_container(options, resolve=True) if options else {}
        named.options = literal({**saved_network.options, **user_options})


def fix_architecture(config: Any, weights: Checkpoint | None) -> None:
    """Writes the architecture settings of a named network into the config.

    They come from the checkpoint if it holds the same network, and otherwise from the provider.
    """
    if not (named := named_config(config)):
        return
    saved_network = weights.card.network if weights and weights.card else None
    is_same_network = saved_network and saved_network.name == named.name
    stored = (
        check_stored_network(saved_network).architecture
        if saved_network and is_same_network
        else None
    )
    named.pop("architecture", None)
    if settings := stored or provider_named(named.name).architecture(named.name):
        named.architecture = literal(dict(settings))


def describe_network(config: Any) -> Network | None:
    """Returns the network's description, or None if a name and options cannot rebuild it."""
    if target_of(config) is not ClassificationNet or not (named := named_config(config)):
        return None
    values: Any = OmegaConf.to_container(named, resolve=True)
    options = DictConfig(literal({"options": values.get("options")}), flags={"allow_objects": True})
    if any(mark in dump_config(options) for mark in (LIVE_PREFIX, "_target_:")):
        return None
    if values.get("image_size"):
        values["image_size"] = as_size(values["image_size"])
    return from_mapping(Network, values)


def inherited_preprocessing(config: Any, weights: Checkpoint | None) -> Preprocessing:
    """Returns the checkpoint's preprocessing, or else that of the config's published weights."""
    if weights and weights.card:
        return weights.card.preprocessing
    if not (named := named_config(config)):
        return Preprocessing()
    return provider_named(named.name).preprocessing(named.name, named.get("pretrained"))


def classes_to_score(
    config: Any, weights: Checkpoint | None, in_data: list[str] | None, are_numbers: bool = False
) -> tuple[list[str] | None, int | None]:
    """Returns the class names and the number of outputs of the weights to evaluate.

    Either result is None if it is not known.

    Args:
        config: the `model` node.
        weights: a checkpoint, or None for the published weights that the config names.
        in_data: the dataset's class names.
        are_numbers: whether those names are indices of outputs, as in shards with numeric labels.
    """
    numbers = {int(name): name for name in in_data or ()} if are_numbers else {}
    network = named_config(config)
    if weights and (card := weights.card) and card.class_names:
        return list(card.class_names), card.network.num_classes if card.network else None
    if weights is None:
        if not network or not network.get("pretrained"):
            raise UserError(
                "There are no weights to score, only random ones. Set train.init_checkpoint=FILE, "
                "add --resume for the run in train.output_dir, or set model.model.pretrained=true."
            )
        names = pretrained_classes(network.name, network.pretrained)
        require(names, f"{network.name} has no ImageNet head to score. Fine-tune it first.")
        require(
            network.get("num_classes") in (None, len(names or ())),
            "model.model.num_classes would replace the pretrained head. Set it to null.",
        )
        return _by_number(numbers, len(names or ())) if numbers else names, None
    fix_architecture(config, weights)
    outputs = head_size(build(network, pretrained=False), weights.model) if network else None
    if numbers:
        names = _by_number(numbers, outputs or max(numbers) + 1)
        return names, len(names)
    if not network:
        return None, len(in_data) if in_data else None
    imagenet = pretrained_classes("resnet50", True) or []
    if in_data and outputs == len(imagenet) and set(in_data) <= set(imagenet):
        return imagenet, outputs
    require(
        not in_data or outputs in (None, len(in_data)),
        f"{weights.origin} has {outputs} outputs and no class names, but the dataset has "
        f"{len(in_data or ())} classes, so they cannot be matched. Use its own dataset.",
    )
    return in_data, outputs


def _by_number(numbers: dict[int, str], outputs: int) -> list[str]:
    require(
        max(numbers) < outputs,
        f"The shards have class {max(numbers)}, but the weights have {outputs} outputs and no "
        "names for them. Class numbers are positions among the outputs, from 0.",
    )
    return [numbers.get(n, str(n)) for n in range(outputs)]

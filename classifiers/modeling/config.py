"""The `model` of a config: what a card writes into it, and what it says of the network."""

import logging
from typing import Any

from omegaconf import DictConfig, OmegaConf

from classifiers.checkpoint import Checkpoint, ModelCard, Network, Preprocessing
from classifiers.checkpoint.card import NORMALIZATION, SINGLE_LABEL, from_mapping
from classifiers.config import build, dump_config, target_of
from classifiers.config.nodes import calls, fill, parameters_of
from classifiers.config.save import LIVE_PREFIX
from classifiers.errors import UserError, require
from classifiers.modeling.classification_net import ClassificationNet
from classifiers.modeling.networks import build_network, pretrained_classes
from classifiers.modeling.providers import provider_named
from classifiers.modeling.weights import head_size
from classifiers.sizes import GivenSize, as_size

logger = logging.getLogger(__name__)


def _inner_config(config: Any) -> DictConfig | None:
    inner = config.get("model") if isinstance(config, DictConfig) else None
    return inner if isinstance(inner, DictConfig) else None


def named_config(config: Any) -> DictConfig | None:
    """`model.model`, if it names its network."""
    return inner if calls(inner := _inner_config(config), build_network) else None


def fit_network(config: Any, image_size: GivenSize | None) -> None:
    """Builds a named network for this size. None leaves it its own."""
    if named := named_config(config):
        fill(named, image_size=image_size)


def apply_card(config: Any, card: ModelCard, outputs: int | None = None) -> None:
    """Writes in what `card` says. `outputs` defaults to its class count."""
    inner, known = _inner_config(config), card.preprocessing
    if inner and (named_config(config) or "num_classes" in inner):
        fill(inner, num_classes=outputs or len(card.class_names or ()) or None)
    if not calls(config, ClassificationNet):
        return
    for key in NORMALIZATION:
        config[key] = config.get(key) if getattr(known, key) is None else getattr(known, key)
    if target_of(config) is ClassificationNet:  # a subclass may not take these
        fill(config, image_size=known.image_size)
        config.task = card.task
    elif card.task != SINGLE_LABEL:
        takes_task = {"task", "**"} & parameters_of(target_of(config)).keys()
        require(
            takes_task, f"For {card.task} data, your model's class must take and pass on `task`."
        )
        config.task = card.task


def adopt_network(config: Any, card: ModelCard, keep_name: bool) -> None:
    """Makes a named network the card's. For the same name, the config's own options still win."""
    if not (named := named_config(config)) or not (theirs := card.network):
        return
    if named.name != theirs.name and not keep_name:
        logger.info(f"Model:      {theirs.name}, as the checkpoint says")
        named.name, named.num_classes, named.options = theirs.name, None, None
    if named.name == theirs.name and theirs.options:
        named.options = {**theirs.options, **(named.get("options") or {})}


def fix_architecture(config: Any, weights: Checkpoint | None) -> None:
    """Writes in the settings that a name stands for: a checkpoint's own, if it has that name."""
    if not (named := named_config(config)):
        return
    theirs = weights.card.network if weights and weights.card else None
    stored = theirs.architecture if theirs and theirs.name == named.name else None
    named.pop("architecture", None)
    if settings := stored or provider_named(named.name).architecture(named.name):
        named.architecture = settings


def describe_network(config: Any) -> Network | None:
    """None unless its name and its options are all that it takes to build the model again."""
    if target_of(config) is not ClassificationNet or not (named := named_config(config)):
        return None
    values: Any = OmegaConf.to_container(named, resolve=True)
    options = DictConfig({"options": values.get("options")}, flags={"allow_objects": True})
    if LIVE_PREFIX in dump_config(options):
        return None
    if values.get("image_size"):
        values["image_size"] = as_size(values["image_size"])
    return from_mapping(Network, values)


def inherited_preprocessing(config: Any, weights: Checkpoint | None) -> Preprocessing:
    """That of our checkpoint, or else of the published weights that the config names."""
    if weights and weights.card:
        return weights.card.preprocessing
    if not (named := named_config(config)):
        return Preprocessing()
    return provider_named(named.name).preprocessing(named.name, named.get("pretrained"))


def classes_to_score(
    config: Any, weights: Checkpoint | None, in_data: list[str] | None, are_numbers: bool = False
) -> tuple[list[str] | None, int | None]:
    """The names and the number of the outputs of `weights`, or of the published ones.

    `are_numbers`: the classes `in_data` are positions among outputs that have no such names.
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

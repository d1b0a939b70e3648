"""What the user asks of `auto`, and the configs of the runs that follow from it."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig

from classifiers.auto.networks import DEFAULT_NETWORKS, Network, network_named
from classifiers.config import apply_overrides, dump_config, load_config
from classifiers.config.overrides import Overrides, keys_of
from classifiers.data import inherit_options
from classifiers.data.datasets import identity
from classifiers.data.datasets.opening import DatasetOpener, name_root, sharing_opener
from classifiers.data.datasets.unlabelled import ImageFiles
from classifiers.data.splits import open_training
from classifiers.engine.inputs_digest import add_inputs_digest
from classifiers.utils.errors import require, some_of

DATASET, TEST_DATASET = "dataloader.train.dataset", "dataloader.test.dataset"
MAX_CROSS_VALIDATED = 500  # images; a larger dataset can spare a hold-out
_CHOSEN_HERE = {
    *(
        f"train.{key}"
        for key in ("epochs", "max_iter", "init_checkpoint", "patience", "output_dir")
    ),
    *(f"{DATASET}.{key}" for key in ("root", "split", "folds", "fold", "max_images")),
    "model.teacher",
    "dataloader.train.unlabelled",
}


@dataclass(frozen=True)
class Request:
    """The arguments of `classifiers.auto`, which describes them."""

    root: str
    minutes: float
    max_ms: float | None = None
    unlabelled: str | None = None
    networks: Sequence[str] = ()
    overrides: Overrides = ()

    def __post_init__(self) -> None:
        limit = 1 if self.max_ms is None else self.max_ms
        for name, value in (("The minutes", self.minutes), ("The milliseconds", limit)):
            is_number = isinstance(value, int | float) and math.isfinite(value)
            require(is_number and value > 0, f"{name} must be a positive number, not {value!r}.")

    def device_config(self) -> DictConfig:
        """Returns a config with the user's keys, which say among other things where to compute."""
        return load_config("finetune", _with_full_keys(self.overrides))


class Recipes:
    """Makes the configs of a request. A key that the user states wins over `auto`'s choice.

    Attributes:
        networks: those to try, in order.
        cross_validates: whether the dataset is small and has no validation images of its own.
        cropping: keys that `config` adds, once they have been chosen.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.opener = request, DatasetOpener()
        self._overrides = _with_full_keys(request.overrides)
        self.stated = set(keys_of(self._overrides))
        require(
            not (keys := sorted(self.stated & _CHOSEN_HERE)),
            f"auto sets {some_of(keys)} itself, from its own arguments and the data. To state "
            "such keys, use `classifiers train`.",
        )
        self.cropping: dict[str, Any] = {}
        self.cross_validates = False
        cfg = self.config("finetune", {})
        require(
            cfg.dataloader.get("test") is not None and cfg.dataloader.get("evaluator") is not None,
            "auto scores its model, so it needs dataloader.test and dataloader.evaluator.",
        )
        names = [cfg.model.model.name] if "model.model.name" in self.stated else request.networks
        self.networks: Sequence[Network] = (
            list(map(network_named, dict.fromkeys(names))) or DEFAULT_NETWORKS
        )
        train, test = cfg.dataloader.train.dataset, cfg.dataloader.test.dataset
        with sharing_opener(cfg.dataloader, self.opener):
            self.opener.fetch_together([train.root])
            catalog = inherit_options.whole(train).catalog
            has_validation = train.get("holdout") or not identity.same_place(train.root, test.root)
            self.holdout = open_training(cfg.dataloader.train, cfg.dataloader.test).dataset.holdout
        self.cross_validates = (
            catalog.is_unsplit and not has_validation and len(catalog) <= MAX_CROSS_VALIDATED
        )
        self.unlabelled = ImageFiles(request.unlabelled) if request.unlabelled else None

    def config(self, recipe: str, chosen: Mapping[str, Any], validates: bool = True) -> DictConfig:
        """Returns a shipped recipe with the `chosen` keys, and then the user's."""
        cfg = load_config(recipe)
        keys = {f"{DATASET}.root": name_root(self.request.root), "train.seed": 0, **self.cropping}
        apply_overrides(cfg, keys | dict(chosen))
        cfg = load_config(cfg, self._overrides)
        if self.cross_validates:
            cfg.dataloader.train.dataset.holdout = 0.0
        elif not validates:  # the validation images must stay out of training all the same
            cfg.dataloader.train.dataset.holdout = self.holdout
        if self.cross_validates or not validates:
            cfg.dataloader.test = None
        return cfg

    def digest(self) -> str:
        """Identifies the request with its images and labels, apart from its minutes."""
        cfg = self.config("finetune", {})
        cfg.train.device = None  # a search may continue on another device
        add_inputs_digest(cfg, self.opener)
        digest = hashlib.sha256(
            repr((dump_config(cfg), self.networks, self.request.max_ms)).encode()
        )
        digest.update(self.unlabelled.content_digests.tobytes() if self.unlabelled else b"")
        return digest.hexdigest()[:32]


def _with_full_keys(overrides: Overrides) -> Overrides:
    """A key with no dot, such as `label_column`, is an option of the dataset."""
    prefixes = ["" if "." in key else f"{DATASET}." for key in keys_of(overrides)]
    items = [prefix + item for prefix, item in zip(prefixes, overrides)]
    return dict(zip(items, overrides.values())) if isinstance(overrides, Mapping) else items

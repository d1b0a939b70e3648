"""Finding and loading configs."""

import copy
import os
from pathlib import Path

import yaml
from detectron2.config import LazyConfig
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig, OmegaConf
from torch import nn

from classifiers.config.nodes import walk
from classifiers.config.options import add_defaults, default_train
from classifiers.config.overrides import Overrides, apply_overrides
from classifiers.config.save import FORMAT_VERSION, HEADER, LIVE_PREFIX
from classifiers.config.schema import check_config
from classifiers.credentials import NOT_IN_A_ROOT, has_credentials
from classifiers.errors import UserError, require, suggestion

PathManager.set_logging(False)  # iopath's telemetry fails, and prints a traceback

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def _recipe(name: str) -> Path:
    stem = name.removeprefix("configs/").removesuffix(".py")
    shipped = sorted(path.stem for path in RECIPES.glob("*.py"))
    require(
        not os.path.isabs(stem) and (RECIPES / f"{stem}.py").is_file(),
        f"{name} is neither a file nor a shipped recipe ({', '.join(shipped)})."
        + suggestion(stem, shipped),
    )
    return RECIPES / f"{stem}.py"


def get_config(name: str) -> DictConfig:
    """A fresh copy of a shipped recipe, such as `imagenet_r50`, to change."""
    return LazyConfig.load(str(_recipe(name)))


def copy_config(cfg: DictConfig) -> DictConfig:
    """A copy to change and to train. OmegaConf's own would share a live network."""
    own, copies = copy.deepcopy(cfg), dict[int, object]()
    own._set_flag(["readonly", "struct", "allow_objects"], [None, None, True])
    for key, value in list(walk(own)):
        if isinstance(value, nn.Module):
            OmegaConf.update(own, key, copy.deepcopy(value, copies), merge=False)
    return own


def load_config(file: str | os.PathLike[str] | DictConfig, overrides: Overrides = ()) -> DictConfig:
    """Loads a file or a shipped recipe, completes `train`, applies overrides and checks types.

    Of a config, it does so to a copy.
    """
    cfg, path = (copy_config(file), "The config") if isinstance(file, DictConfig) else _load(file)
    for key in ("model", "dataloader"):
        require(
            key in cfg, f"{path} defines no `{key}`. See docs/configs.md for what it must hold."
        )
    if isinstance(cfg.dataloader, DictConfig) and "_target_" not in cfg.dataloader:
        for key in ("pad", "intensity_range"):  # any config takes them
            cfg.dataloader.setdefault(key, None)
    cfg.setdefault("train", {})
    add_defaults(cfg.train, default_train())
    check_config(apply_overrides(cfg, overrides))
    for key, value in walk(cfg):
        if isinstance(value, str) and key.endswith((".root", ".corrections")):
            require(not has_credentials(value), NOT_IN_A_ROOT)
    return cfg


def _load(file: str | os.PathLike[str]) -> tuple[DictConfig, str]:
    require(
        isinstance(file, str | os.PathLike),
        f"A recipe is a name, a file or a config from get_config, not a {type(file).__name__}.",
    )
    path = Path(file).expanduser()
    path = path if path.is_file() else _recipe(str(file))
    require(path.suffix in (".py", ".yaml", ".yml"), f"{path} must be a .py or .yaml file.")
    cfg = LazyConfig.load(str(path)) if path.suffix == ".py" else _load_yaml(path)
    return cfg, str(path)


def _load_yaml(path: Path) -> DictConfig:
    first_line = path.read_text(encoding="utf-8", errors="replace").partition("\n")[0].strip()
    version = first_line.removeprefix(HEADER) if first_line.startswith(HEADER) else ""
    require(
        not version.isdecimal() or int(version) <= FORMAT_VERSION,
        f"{path} has config format {version}, from a later release. Upgrade classifiers.",
    )
    try:
        cfg = LazyConfig.load(str(path))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    require(isinstance(cfg, DictConfig), f"{path} does not hold a config.")
    for key, value in walk(cfg):
        if isinstance(value, str) and value.startswith(LIVE_PREFIX):
            raise UserError(
                f"{path} cannot be run: {key} was {value}, which YAML cannot hold. "
                "Use the Python config that it was saved from."
            )
    return cfg

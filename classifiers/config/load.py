"""Finds config files and shipped recipes, and loads them."""

import copy
import os
from pathlib import Path

from detectron2.config import LazyConfig
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import nn

from classifiers.config.nodes import protect_lists, walk
from classifiers.config.options import add_defaults, default_train, refuse_misspelt_keys
from classifiers.config.overrides import Overrides, apply_overrides
from classifiers.config.python_files import load_python_config
from classifiers.config.save import FORMAT_VERSION, HEADER, LIVE_PREFIX
from classifiers.config.schema import check_config
from classifiers.utils.credentials import NOT_IN_A_ROOT, has_credentials
from classifiers.utils.errors import UserError, require, suggestion
from classifiers.utils.validation import parse_yaml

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
    """Loads a shipped recipe.

    Args:
        name: the recipe's name, such as `imagenet_r50`.

    Returns:
        A fresh config, which the caller may change.

    Raises:
        UserError: if no recipe has that name.
    """
    return LazyConfig.load(str(_recipe(name)))


def copy_config(cfg: DictConfig) -> DictConfig:
    """Returns a writable copy. Unlike OmegaConf's copy, it does not share a live network."""
    copied, copied_objects = copy.deepcopy(cfg), dict[int, object]()
    copied._set_flag(["readonly", "struct", "allow_objects"], [None, None, True])
    for key, value in list(walk(copied)):
        if isinstance(value, nn.Module):
            OmegaConf.update(copied, key, copy.deepcopy(value, copied_objects), merge=False)
    return copied


def load_config(file: str | os.PathLike[str] | DictConfig, overrides: Overrides = ()) -> DictConfig:
    """Loads a config, adds the defaults of `train`, applies overrides and checks the types.

    Args:
        file: a Python or YAML file, a shipped recipe's name, or a config, which is copied.
        overrides: `key=value` strings, or values by dotted key.

    Returns:
        The config.

    Raises:
        UserError: if the file cannot be loaded, or a key or a value is invalid.
    """
    cfg, path = (copy_config(file), "The config") if isinstance(file, DictConfig) else _load(file)
    for key in ("model", "dataloader"):
        require(
            key in cfg, f"{path} defines no `{key}`. See docs/configs.md for what it must hold."
        )
    if isinstance(cfg.dataloader, DictConfig) and "_target_" not in cfg.dataloader:
        for key in ("pad", "intensity_range"):  # these can be set on any config
            cfg.dataloader.setdefault(key, None)
    cfg.setdefault("train", {})
    if saved_format(path) is None:  # a saved config must load as it was run
        refuse_misspelt_keys(cfg.train, default_train(), str(cfg))
    add_defaults(cfg.train, default_train())
    check_config(apply_overrides(cfg, overrides))
    protect_lists(cfg)
    for key, value in walk(cfg):
        if isinstance(value, str) and key.endswith((".root", ".corrections")):
            require(not has_credentials(value), NOT_IN_A_ROOT)
    return cfg


def saved_format(path: str | os.PathLike[str]) -> int | None:
    """Returns the format version of a config that a run saved, and None for any other config."""
    if Path(path).suffix not in (".yaml", ".yml"):
        return None
    text = Path(path).expanduser().read_text(encoding="utf-8", errors="replace")
    version = text.partition("\n")[0].strip().removeprefix(HEADER)
    return int(version) if text.startswith(HEADER) and version.isdecimal() else None


def _load(file: str | os.PathLike[str]) -> tuple[DictConfig, str]:
    require(
        isinstance(file, str | os.PathLike),
        f"A recipe is a name, a file or a config from get_config, not a {type(file).__name__}.",
    )
    path = Path(file).expanduser()
    path = path if path.is_file() else _recipe(str(file))
    require(path.suffix in (".py", ".yaml", ".yml"), f"{path} must be a .py or .yaml file.")
    if path.suffix != ".py":
        return _load_yaml(path), str(path)
    is_shipped = path.resolve().parent == RECIPES
    return LazyConfig.load(str(path)) if is_shipped else load_python_config(path), str(path)


def _load_yaml(path: Path) -> DictConfig:
    require(
        (version := saved_format(path) or 0) <= FORMAT_VERSION,
        f"{path} has config format {version}, from a later release. Upgrade classifiers.",
    )
    try:  # LazyConfig.load would run any Python that the file's tags name
        values = parse_yaml(path.read_text(encoding="utf-8"), str(path))
        cfg = DictConfig(values, flags={"allow_objects": True})
    except (UnicodeDecodeError, OmegaConfBaseException) as error:
        raise UserError(f"{path} is not a valid YAML config: {error}") from error
    for key, value in walk(cfg):
        if isinstance(value, str) and value.startswith(LIVE_PREFIX):
            raise UserError(
                f"{path} cannot be run: {key} was {value}, which YAML cannot hold. "
                "Use the Python config that it was saved from."
            )
    return cfg

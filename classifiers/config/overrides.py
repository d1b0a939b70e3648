"""Applies overrides: `key=value` from the command line, or values by key from Python.

detectron2's own parser accepts unknown keys and wrong types, and rejects many paths.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from classifiers.config.nodes import literal, parameters_of, target_of, walk
from classifiers.config.schema import check_kind, declared, kind_of, kinds_of
from classifiers.utils.credentials import hide_credentials
from classifiers.utils.errors import UserError, require, suggestion

Overrides = Sequence[str] | Mapping[str, Any]
_NULL = type(None)
_WORDS = {"null": None, "none": None, "true": True, "false": False}
# The types of keys that take several, and that belong to no function with annotations.
_KINDS: dict[str, set[Any]] = {
    "dataloader.image_size": {int, list, _NULL},
    "dataloader.train_image_size": {int, list, _NULL},
    "dataloader.intensity_range": {str, list, _NULL},
}
# The keys of these mappings are users' text, not keys of the config. Each is replaced as a whole.
_TEXT_MAPS = ("label_map",)
# YAML needs a space after the colon in `{a:1}`. Group 1 matches quoted text and URIs, which stay.
_TIGHT_COLON = re.compile(r"""((?<!\w)(?:'[^']*'|"[^"]*")|://[^\s,\]}]*)|(?<=\w):(?=[^\s/])""")
_INTERPOLATION = re.compile(r"\$\{(oc\.env:[^}]+|\.*\w+(\.\w+)+|\.+\w+)\}")


def apply_overrides(cfg: DictConfig, overrides: Overrides) -> DictConfig:
    """Changes `cfg` in place, and returns it.

    Args:
        overrides: `key=value` strings, or a mapping from dotted keys to values.

    Raises:
        UserError: for an unknown key or a value of the wrong type.
    """
    overrides = list(overrides) if isinstance(overrides, Iterator) else overrides
    keys_of(overrides)
    if isinstance(overrides, Mapping):
        for key, value in overrides.items():
            _set(cfg, key, value)
        return cfg
    for override in overrides:
        key, equals, text = override.partition("=")
        require(
            key and equals and "://" not in key,
            f"{hide_credentials(override)!r} is not an override. Write key=value, with no space.",
        )
        node, name = _locate(cfg, key)
        if name in _TEXT_MAPS and not _INTERPOLATION.fullmatch(text):
            _set_text_map(node, name, text)
            continue
        kinds = _expected_kinds(node, key, name)
        value = _parse(text, kinds)
        if isinstance(value, dict) and isinstance(_current(node, name), DictConfig):
            apply_overrides(cfg, [f"{key}.{k}={_unparse(item)}" for k, item in value.items()])
            continue
        if not (isinstance(value, str) and _INTERPOLATION.search(value)):
            _check(key, value, kinds, _current(node, name))
        node[name] = _as_typed(value)
    return cfg


def keys_of(overrides: Overrides) -> list[str]:
    """Returns the keys that `overrides` set. Raises `UserError` if they have the wrong form."""
    require(
        isinstance(overrides, Iterable)
        and not isinstance(overrides, str)
        and all(isinstance(item, str) for item in overrides),
        f"Overrides are a dict by dotted key, or a list of key=value, not {overrides!r:.80}.",
    )
    return [item.partition("=")[0] for item in overrides]


def _set(cfg: DictConfig, key: str, value: Any) -> None:
    """Sets a value from Python. A string is parsed only if the key does not take text."""
    node, name = _locate(cfg, key)
    if name in _TEXT_MAPS:
        _set_text_map(node, name, value)
        return
    kinds, current = _expected_kinds(node, key, name), _current(node, name)
    if isinstance(value, str) and kinds - {_NULL} and str not in kinds:
        value = _parse(value, kinds)
    if kind_of(value) is dict and isinstance(current, DictConfig):
        apply_overrides(cfg, {f"{key}.{inner}": item for inner, item in value.items()})
        return
    if kind_of(value := literal(value)):  # rather than a lazy call or an object
        _check(key, value, kinds, current)
    else:
        require(
            not kinds - {_NULL} or target_of(value) or not kind_of(current),
            f"{key} takes a plain value, not a {type(value).__name__}.",
        )
    node[name] = value


def _set_text_map(node: Any, name: str, value: Any) -> None:
    value = _parse_text_map(name, value) if isinstance(value, str) else value
    require(
        value is None or kind_of(value) is dict,
        f"{name} must be a mapping, such as {{'kitten': 'cat'}}, not {value!r:.80}.",
    )
    for item in (item for pair in (value or {}).items() for item in pair):
        require(
            kind_of(literal(item)) not in (None, list, dict),
            f"{name} takes text and numbers, not {item!r:.80}.",
        )
    node[name] = value and {str(label): literal(target) for label, target in value.items()}


def _parse_text_map(name: str, text: str) -> dict[str, str | None] | None:
    """Parses `{a: b, "0.5": null}`. All but a value of `null` stays text, exactly as typed."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    if _WORDS.get(text.lower(), text) is None:
        return None
    mapping = None
    with contextlib.suppress(yaml.YAMLError, RecursionError):
        spaced = _TIGHT_COLON.sub(lambda match: match[1] or ": ", text)
        mapping = yaml.compose(spaced, yaml.BaseLoader) if text.lstrip().startswith("{") else None
    if not isinstance(mapping, yaml.MappingNode) or not all(
        isinstance(item, yaml.ScalarNode) and (item.style or item.value)
        for pair in mapping.value
        for item in pair
    ):
        raise UserError(
            f"""{name} is written as in {name}='{{"kitten": "cat", "-1": null}}', not {text!r}. """
            "Put single quotes around the whole, and double quotes around each label."
        )
    values: dict[str, str | None] = {}
    for label, target in mapping.value:
        word = "" if target.style else target.value.lower()
        require(label.value not in values, f"{name} has the label {label.value!r} twice.")
        require(
            word != "none",
            f"{name} gives {label.value!r} the value {target.value}. Write null to drop the "
            f'label, or "{target.value}" in quotes for a class of that name.',
        )
        values[label.value] = None if word in ("null", "~") else target.value
    return values


def _as_typed(value: Any) -> Any:
    """On the command line, `${` is text unless it plainly refers to a key or a variable."""
    if isinstance(value, list):
        return list(map(_as_typed, value))
    if isinstance(value, dict):
        return {key: _as_typed(item) for key, item in value.items()}
    return value if isinstance(value, str) and _INTERPOLATION.search(value) else literal(value)


def _locate(cfg: DictConfig, key: str) -> tuple[Any, Any]:
    """Returns the node that holds `key`, and the key's name or index in that node."""
    node: Any = cfg
    names = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    takes_any_key = False
    for depth, name in enumerate(names):
        prefix, is_last = ".".join(names[:depth]), depth == len(names) - 1
        if isinstance(node, ListConfig):
            require(name.isdecimal() and int(name) < len(node), f"{prefix} has no item {name}.")
            parent, index = node, int(name)
        elif isinstance(node, DictConfig):
            annotations = declared(node, prefix)
            near_miss = suggestion(name, [*annotations, *map(str, node)], cutoff=0.75)
            may_be_added = (
                name in annotations or takes_any_key or ("**" in annotations and not near_miss)
            )
            takes_any_key = (
                name in annotations and dict in kinds_of(annotations[name]) and target_of(node)
            )
            if takes_any_key and not is_last and node.get(name) is None:
                node[name] = {}
            if name not in node.keys() and not (is_last and may_be_added):  # noqa: SIM118
                raise UserError(f"Unknown key {key}.{_nearest(cfg, key)}")
            parent, index = node, name  # type: ignore[assignment]
        else:
            what = "a plain value" if kind_of(node) else f"a live {type(node).__name__}"
            raise UserError(f"Cannot set {key}: {prefix} is {what}, with no keys of its own.")
        node = None if is_last else parent[index]
    return parent, index


def _nearest(cfg: DictConfig, key: str) -> str:
    """Returns a sentence that suggests the valid key most like `key`."""
    valid_keys = []
    for prefix, node in walk(cfg):
        if isinstance(node, DictConfig):
            names = {*map(str, node), *declared(node, prefix)} - {"_target_", "**"}
            valid_keys += [f"{prefix}.{name}".lstrip(".") for name in sorted(names)]
    misplaced = [
        other for other in valid_keys if other.rpartition(".")[2] == key.rpartition(".")[2]
    ]
    return suggestion(key, misplaced, 0) or suggestion(key, valid_keys, 0)


def _current(node: Any, name: Any) -> Any:
    return OmegaConf.select(node, str(name), throw_on_resolution_failure=False)


def _expected_kinds(node: Any, key: str, name: Any) -> set[Any]:
    """The types that a key takes: from its annotation, or else from its value or its default."""
    kinds = _KINDS.get(key) or kinds_of(declared(node, key.rpartition(".")[0]).get(name))
    if kinds - {_NULL}:
        return kinds
    example = _current(node, name)
    if example is None and (target := target_of(node)) and name in parameters_of(target):
        example = parameters_of(target)[name].default
    kind = None if example is None else kind_of(example)
    if kind in (int, float):  # 0 may stand for a fraction, and 224 for [224, 224]
        return {float, list, _NULL} if target_of(node) else {float, _NULL}
    return {kind, _NULL} if kind else set()


def _parse(text: str, kinds: set[Any]) -> Any:
    """Parses a value. Expected text is kept as typed, so `2024_01` and `a,b=c` remain paths."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if text.lower() in _WORDS and (str not in kinds or type(_WORDS[text.lower()]) in kinds):
        return _WORDS[text.lower()]
    if str in kinds and not kinds & {int, float, list}:
        return text
    if {str, int} <= kinds and float not in kinds:
        return _parse_names(text) if list in kinds else _name_or_position(text)
    if text.startswith("(") and text.endswith(")"):
        text = f"[{text[1:-1]}]"
    if text.startswith(("[", "{")):
        with contextlib.suppress(yaml.YAMLError):
            spaced = _TIGHT_COLON.sub(lambda match: match[1] or ": ", text)
            return _parse_items(yaml.load(spaced, yaml.BaseLoader))
    if re.fullmatch(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                value = number(text)
                whole = int in kinds and float not in kinds and float(value).is_integer()
                return int(value) if whole else value
    return text


def _name_or_position(text: str) -> str | int:
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]*", text) else text


def _parse_names(text: str) -> Any:
    """Parses a column name or position, or a list of them. Here `no` and `"1"` are names."""
    if text[:1] + text[-1:] in ("[]", "()"):
        with contextlib.suppress(yaml.YAMLError):
            items = getattr(yaml.compose(f"[{text[1:-1]}]", yaml.BaseLoader), "value", [])
            if all(isinstance(item, yaml.ScalarNode) for item in items):
                return [n.value if n.style else _name_or_position(n.value) for n in items]
    return _name_or_position(text)


def _parse_items(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _parse_items(item) for key, item in value.items()}
    return list(map(_parse_items, value)) if isinstance(value, list) else _parse(value, set())


def _unparse(value: Any) -> str:
    return "null" if value is None else str(value)


def _check(key: str, value: Any, kinds: set[Any], current: Any) -> None:
    if isinstance(current, DictConfig) and value is not None:
        keys = [name for name in current if name != "_target_"]
        example = f", such as {key}.{keys[0]!s}" if keys else ""
        raise UserError(f"{key} is a group of keys, not a value. Set one of them{example}.")
    check_kind(key, value, kinds)
    if isinstance(value, list) and isinstance(current, ListConfig):
        numeric = len(current) and all(kind_of(item) in (int, float) for item in current)
        for item in value if numeric else ():
            check_kind(f"Each item of {key}", item, {float})

"""Turns what was read from a file into typed values, or refuses it.

Checkpoints, packs and caches may be damaged or come from strangers. Their readers give what they
have parsed to `validated`, which follows the annotations of a dataclass. So a new field needs only
its annotation, with a `Rule` if not every value of its type makes sense.
"""

import dataclasses
import functools
import json
import math
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import yaml

from classifiers.utils.errors import UserError

# A few bytes of YAML or pickle can refer to themselves, and so stand for any number of values.
_MAX_VALUES, _MAX_DEPTH = 1_000_000, 50
_WORDS: dict[Any, str] = {
    types.NoneType: "null",
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Sequence: "a list",
    Mapping: "a group of keys",
}


class InvalidValue(UserError):
    """Stored data does not have the form that it should."""


class Rule(NamedTuple):
    """Narrows a type, as in `Annotated[int, Rule("even", lambda number: number % 2 == 0)]`."""

    description: str  # completes the sentence "It must be ..."
    holds: Callable[[Any], object]


Count = Annotated[int, Rule("0 or more", lambda number: number >= 0)]
Finite = Annotated[float, Rule("finite", math.isfinite)]
Positive = Annotated[Finite, Rule("above 0", lambda number: number > 0)]
Share = Annotated[float, Rule("from 0 to 1", lambda number: 0 <= number <= 1)]
PathText = Annotated[str, Rule("a path", lambda text: "\0" not in text)]


def validated(kind: Any, value: Any, name: str = "") -> Any:
    """Returns `value` as the type `kind`, or raises `InvalidValue`.

    Nothing is converted, except that a mapping may become a dataclass, and a list a tuple.

    Args:
        kind: any annotation. `Any` means what JSON can hold, without a config's `_target_` key,
            and `object` anything at all. Keys that a dataclass lacks are dropped, and those that a
            `TypedDict` lacks count as `Any`.
        name: what the message calls the value.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        _check_plain(value, name)
        return value
    if origin in (typing.NotRequired, typing.Required):
        return validated(arguments[0], value, name)
    if origin is Annotated:
        value = validated(arguments[0], value, name)
        for rule in arguments[1:]:
            if not rule.holds(value):
                _refuse(name, rule.description, value)
        return value
    if origin is Literal:
        if not any(type(value) is type(choice) and value == choice for choice in arguments):
            _refuse(name, " or ".join(map(repr, arguments)), value)
        return value
    if origin in (typing.Union, types.UnionType):
        return _one_of(arguments, value, name)
    if dataclasses.is_dataclass(kind) and type(value) is kind:
        value = vars(value)
    if not _has_form(value, form := _form_of(kind)):
        _refuse(name, _in_words(kind), value)
    if form is Mapping:
        return _mapping(kind, value, name)
    if form is Sequence:
        return _sequence(kind, value, name)
    if form in (int, float) and isinstance(value, int) and value.bit_length() > 64:
        _refuse(name, "a number of at most 64 bits", ...)
    return value


def parse_json(kind: Any, data: str | bytes, name: str = "") -> Any:
    """Parses JSON text, and validates the result as `validated` does."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"{name or 'it'} is not valid JSON: {error}") from error
    return validated(kind, value, name)


def parse_yaml(text: str, name: str) -> dict[Any, Any]:
    """Reads a mapping with the safe loader, which builds no Python object that the text names."""
    try:
        loader = yaml.SafeLoader(text)
        _check_size(document := loader.get_single_node(), _yaml_children, name)
        values = loader.construct_document(document) if document else None
    except InvalidValue:
        raise
    except Exception as error:  # besides YAMLError, each malformed tag raises its own kind
        advice = "\nTags that build Python objects are never loaded." * ("python/" in str(error))
        raise InvalidValue(f"{name} is not valid YAML: {error}{advice}") from error
    return validated(dict[object, object], {} if values is None else values, name)


@functools.cache
def _form_of(kind: Any) -> Any:
    """The class that a value of this annotation has in a file."""
    origin = typing.get_origin(kind) or kind
    if origin is Annotated:
        return _form_of(typing.get_args(kind)[0])
    if origin is Literal:
        return type(typing.get_args(kind)[0])
    if origin is Any or origin in (typing.Union, types.UnionType):
        return object
    if dataclasses.is_dataclass(origin) or issubclass(origin, Mapping):
        return Mapping
    return Sequence if origin is Sequence or issubclass(origin, list | tuple) else origin


def _has_form(value: Any, form: Any) -> bool:
    if form in (int, float):
        return isinstance(value, int | form) and not isinstance(value, bool)
    return isinstance(value, list | tuple if form is Sequence else form)


def _in_words(kind: Any) -> str:
    return _WORDS.get(form := _form_of(kind)) or f"a {form.__name__}"


def _refuse(name: str, expected: str, value: Any) -> NoReturn:
    shown = "" if value is ... else f", not {reprlib.repr(value)}"
    raise InvalidValue(f"{name or 'its content'} must be {expected}{shown}")


def _one_of(kinds: Sequence[Any], value: Any, name: str) -> Any:
    failure = None
    for kind in kinds:
        if _has_form(value, _form_of(kind)) or type(value) is kind:
            try:
                return validated(kind, value, name)
            except InvalidValue as error:
                failure = error
    if failure:
        raise failure
    _refuse(name, " or ".join(dict.fromkeys(map(_in_words, kinds))), value)


@functools.cache
def _fields_of(kind: type) -> dict[str, Any]:
    annotations = typing.get_type_hints(kind, include_extras=True)
    if dataclasses.is_dataclass(kind):
        return {item.name: annotations[item.name] for item in dataclasses.fields(kind) if item.init}
    return annotations


def _required_keys(kind: Any) -> Iterable[str]:
    if typing.is_typeddict(kind):
        return sorted(kind.__required_keys__)
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [f.name for f in fields if f.init and f.default is f.default_factory]


def _mapping(kind: Any, values: Mapping[Any, Any], name: str) -> Any:
    prefix = f"{name}." if name else ""
    for key in _required_keys(kind):
        if key not in values:
            raise InvalidValue(f"{prefix}{key} is missing")
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = {key: item for key, item in _fields_of(kind).items() if key in values}
        return kind(**{key: validated(fields[key], values[key], prefix + key) for key in fields})
    fields = _fields_of(kind) if typing.is_typeddict(kind) else {}
    key_kind, item_kind = typing.get_args(kind) or (str, Any)
    if item_kind is Any:
        _check_no_call(values, name)
    for key in values:
        validated(key_kind, key, f"each key of {name or 'it'}")
    return {
        key: validated(fields.get(key, item_kind), item, f"{prefix}{key!s:.80}")
        for key, item in values.items()
    }


def _sequence(kind: Any, values: Sequence[Any], name: str) -> Any:
    origin, kinds = typing.get_origin(kind) or kind, typing.get_args(kind) or (Any, ...)
    is_named_tuple = hasattr(origin, "_fields")
    if is_named_tuple:
        kinds = tuple(_fields_of(origin).values())
    elif origin is not tuple or kinds[-1] is ...:
        kinds = kinds[:1] * len(values)
    if not len(kinds) - len(getattr(origin, "_field_defaults", ())) <= len(values) <= len(kinds):
        _refuse(name, f"a list of {len(kinds)} items", values)
    items = [validated(*pair, f"{name}[{n}]") for n, pair in enumerate(zip(kinds, values))]
    if is_named_tuple:
        return origin(*items)
    is_tuple = origin is tuple or (origin is Sequence and isinstance(values, tuple))
    return tuple(items) if is_tuple else items


def _check_no_call(values: Mapping[Any, Any], name: str) -> None:
    if "_target_" in values:
        raise InvalidValue(f"{name or 'it'} names code to run (_target_), which is never done")


def _check_plain(value: Any, name: str) -> None:
    def children(item: Any) -> Sequence[Any]:
        if isinstance(item, Mapping):
            _check_no_call(item, name)
            if not all(isinstance(key, str | int | float) for key in item):
                _refuse(f"each key of {name or 'it'}", "text or a number", ...)
            return list(item.values())
        if not isinstance(item, list | tuple | str | int | float | None):
            _refuse(name, "made of numbers, text, lists and groups of keys", item)
        return item if isinstance(item, list | tuple) else ()

    _check_size(value, children, name)


def _yaml_children(node: yaml.Node | None) -> Sequence[Any]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _check_size(root: Any, children: Callable[[Any], Sequence[Any]], name: str) -> None:
    pending, count = [(root, 0)], 0
    while pending:
        item, depth = pending.pop()
        count += len(below := children(item))
        if count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise InvalidValue(
                f"{name or 'it'} has more than {_MAX_VALUES:,} values or {_MAX_DEPTH} levels"
            )
        pending += [(child, depth + 1) for child in below]

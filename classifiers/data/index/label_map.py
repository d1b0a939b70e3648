"""The value of the key `label_map`, which merges, renames or drops labels."""

import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from classifiers.data.index.names import class_name
from classifiers.utils.errors import UserError, require

# A number with leading zeros, such as 007, is a name.
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


class LabelMap(Mapping[str, str | None]):
    """The new name of each label, or None if the label is dropped. It cannot be changed.

    A key matches the label that is spelt like it. A key that is a number also matches other
    spellings of that number, so `-1` matches `-1.0`, unless it is padded with zeros as `1.000` is.
    Each label is renamed once, not in a chain. A key such as `Edema=-1` is for one column's cells.
    """

    def __init__(self, given: Mapping[Any, Any] | None = None) -> None:
        require(
            isinstance(given, Mapping | None),
            f"label_map must give each label its new name, as in {{kitten: cat}}, not {given!r}.",
        )
        self._names: dict[str, str | None] = {}
        for label, target in (given or {}).items():
            key, name = _as_text(label), _new_name(label, target)
            require(key not in self._names, f"label_map has the label {key!r} twice.")
            self._names[key] = name
        # In a config, this key would turn the map into a call of its value.
        require("_target_" not in self._names, "label_map cannot rename the label '_target_'.")
        self._by_number = {
            number: key
            for key in sorted(self._names)
            if (number := _as_number(key)) and not re.search(r"\.\d+0$", key)
        }

    def __getitem__(self, key: str) -> str | None:
        return self._names[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __hash__(self) -> int:
        return hash(frozenset(self._names.items()))

    def __repr__(self) -> str:
        return repr(self._names)

    def key_of(self, label: str) -> str | None:
        """Returns the key that matches `label`, if there is one."""
        if label in self._names:
            return label
        number = _as_number(label) if self._by_number else None
        return self._by_number.get(number) if number else None

    def key_in(self, column: str, cell: str) -> str | None:
        """Returns the key that matches a cell. One that names the cell's column comes first."""
        return self.key_of(column_key(column, cell)) or self.key_of(cell)

    def rename(self, label: str) -> str | None:
        """Returns the new name of `label`, which is `label` itself if no key matches it."""
        key = self.key_of(label)
        return label if key is None else self._names[key]

    def rename_all(self, labels: Iterable[str]) -> tuple[str, ...]:
        """Returns the distinct new names of `labels`, sorted, without the dropped ones."""
        return tuple(sorted({name for name in map(self.rename, labels) if name is not None}))

    def matching(self, labels: Iterable[str]) -> dict[str, str | None]:
        """Returns the entries whose keys match any of `labels`."""
        keys = set(map(self.key_of, labels))
        return {key: name for key, name in self._names.items() if key in keys}

    def choice(self, more: Mapping[str, str | None]) -> dict[str, Any]:
        """Returns the key `label_map` with further entries, as a choice for `Ambiguous`."""
        return {"label_map": {**self._names, **more}}


def column_key(column: str, cell: str) -> str:
    """Names a value together with its column, as in `severity=2`."""
    return f"{column}={cell}"


def _as_number(label: str) -> tuple[str, Decimal] | None:
    """Splits a label that is a number into its column's name, if it has one, and its value."""
    column, equals, cell = label.rpartition("=")
    return (column + equals, Decimal(cell)) if _NUMBER.fullmatch(cell) else None


def _as_text(value: Any) -> str:
    if not isinstance(value, str | numbers.Real):
        raise UserError(f"The labels in label_map must be text or numbers, not {value!r}.")
    return class_name(str(value))


def _new_name(label: Any, target: Any) -> str | None:
    if target is None:
        return None
    require(
        not isinstance(target, bool),
        f"label_map gives {label!r} the name {target}. Put the name in quotes, since YAML reads "
        "words such as yes and no as true and false.",
    )
    name = _as_text(target).strip()
    require(name, f"label_map gives {label!r} an empty name. To drop the label, write null.")
    require("\n" not in name, f"label_map: {name!r} spans lines.")
    return name

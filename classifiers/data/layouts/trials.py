"""Tries the choices of an ambiguous dataset, so that its error suggests only keys that work."""

import dataclasses
from collections import Counter, deque
from collections.abc import Callable, Iterator

import numpy as np

from classifiers.data.index.ambiguity import Ambiguous, UnlabelledImages
from classifiers.data.index.catalog import SPLITS, TRAIN, Catalog
from classifiers.data.index.describe_targets import describe_targets
from classifiers.data.index.read_options import KEY_HINT, ReadOptions, format_keys
from classifiers.data.index.relabel import relabel
from classifiers.data.layouts.evidence import Keys, NotClasses, Reading
from classifiers.utils.errors import UserError, some_of

MAX_TRIALS = 40  # each is a whole scan
_MAX_NAME = 40  # characters of a class's name

Read = Callable[[str, ReadOptions], Reading]


def with_tried_choices(
    doubt: Ambiguous, rivals: list[Keys], path: str, options: ReadOptions, read: Read
) -> Ambiguous:
    """Returns the error to show for `doubt`. It lists each reading that works, with its keys.

    `rivals` are further keys to try. Unlike the doubt's own, they are listed only if what they give
    is plausible, and nothing is said if they fail.
    """
    plausible: dict[object, tuple[Keys, str]] = {}  # keys that give one catalog are listed once
    unlikely: list[tuple[Keys, str]] = []
    reasons: list[str] = []
    for keys, outcome in _trials([*doubt.choices, *rivals], path, options, read):
        is_own = any(choice.items() <= keys.items() for choice in doubt.choices)
        if isinstance(outcome, UserError):
            reasons += [_without_hint(outcome)] if is_own else []
        elif _is_plausible(outcome):
            catalog = outcome.catalog
            identity = catalog.base, catalog.fingerprint, *catalog.classes, catalog.groups.tobytes()
            plausible.setdefault(identity, (keys, describe(catalog)))
        elif is_own:
            unlikely.append((keys, describe(outcome.catalog)))
    lines = [_without_hint(doubt)]
    if reasons and not plausible and reasons[0] not in lines[0]:
        lines.append(f"The likeliest reading fails: {reasons[0]}")
    if working := list(plausible.values()) or unlikely:
        lines.append(_listing(working))
    error = UnlabelledImages if isinstance(doubt, UnlabelledImages) else Ambiguous
    return error("\n".join(lines), [keys for keys, _ in working])


def _trials(
    choices: list[Keys], path: str, options: ReadOptions, read: Read
) -> Iterator[tuple[Keys, Reading | UserError]]:
    """Yields the outcome of each choice. One that meets a further doubt gets further keys."""
    waiting, tried = deque(choices), list[Keys]([{}])
    while waiting and len(tried) <= MAX_TRIALS:
        if (keys := waiting.popleft()) in tried:
            continue
        tried.append(keys)
        try:
            added = {key: value for key, value in keys.items() if key != "root"}
            stated = dataclasses.replace(options, **added)
            catalog, unexplained = read(keys.get("root", path), stated)
            if problem := catalog.problems.get("train"):
                raise UserError(problem)
            yield keys, Reading(relabel(catalog, stated.label_map), unexplained)
        except UserError as error:
            further = [keys | c for c in error.choices] if isinstance(error, Ambiguous) else []
            further = [each for each in further if each not in tried]
            waiting.extendleft(reversed(further))
            if not further:
                yield keys, error


def _is_plausible(reading: Reading) -> bool:
    """Whether it has classes to tell apart, and its other splits share one with training."""
    catalog = reading.catalog
    if catalog.targets:
        return len(catalog.values) > 1
    has_one_class = len(catalog.classes) < 2 and catalog.label_sets is None
    if has_one_class or any(isinstance(each, NotClasses) for each in reading.unexplained):
        return False
    trained, scored = (
        {name for label in np.unique(labels).tolist() for name in catalog.class_names(label)}
        for labels in (catalog.labels[catalog.splits == TRAIN], catalog.labels[catalog.splits > 0])
    )
    return not scored or not trained.isdisjoint(scored)


def _listing(readings: list[tuple[Keys, str]]) -> str:
    several = "Add the keys of the reading that is right."
    lines = [several if len(readings) > 1 else "If this reading is right, add its keys."]
    if any("root" in keys for keys, _ in readings):
        lines[0] += " A root takes the place of the one that you gave."
    lines[0] += KEY_HINT
    for keys, description in readings:
        lines += [f"  {format_keys(keys)}", f"      {description}"]
    return "\n".join(lines)


def describe(catalog: Catalog) -> str:
    """One line with a catalog's numbers of images, its first classes and its first image."""
    splits = [f"{n:,} {name}" for name, n in zip(SPLITS, np.bincount(catalog.splits).tolist()) if n]
    in_splits = f" ({', '.join(splits)})" if catalog.splits.any() else ""
    is_classes = catalog.has_only_flags or not catalog.targets
    labels = _describe_classes(catalog) if is_classes else _describe_targets(catalog)
    example = catalog.name(0).decode(errors="replace")
    return (
        f"{labels}; {len(catalog):,} image{'s' * (len(catalog) > 1)}"
        f"{in_splits}, such as {example!r}"
    )


def _describe_classes(catalog: Catalog) -> str:
    sizes = Counter(dict.fromkeys(catalog.classes, 0))
    for label, count in enumerate((counts := np.bincount(catalog.labels)).tolist()):
        sizes.update(dict.fromkeys(catalog.class_names(label), count))
    classes = some_of(f"{name[:_MAX_NAME]!r} ({count:,})" for name, count in sizes.items())
    kind = "class" if len(sizes) == 1 else "classes"
    if catalog.label_sets is not None or catalog.targets:
        kind += ", any number of them an image"
    if catalog.targets:
        classes += f", with {counts @ np.isnan(catalog.values).sum(1):,} labels unknown"
    return f"{len(sizes):,} {kind}: {classes}"


def _describe_targets(catalog: Catalog) -> str:
    outputs = describe_targets(catalog.targets, catalog.values[catalog.labels])
    return f"{len(catalog.targets):,} output{'s' * (len(catalog.targets) > 1)}: {outputs}"


def _without_hint(error: UserError) -> str:
    return str(error).replace(KEY_HINT, "")

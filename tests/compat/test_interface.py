"""The calls, command lines and overrides that a release's user docs show still work."""

from inspect import Parameter

import pytest

from tests.compat import interface

pytestmark = pytest.mark.compat

BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def broken_calls(old, new):
    """Why a call that bound to the `old` parameters would not bind alike to the `new`."""
    for position, (name, (kind, default)) in enumerate(old.items()):
        if kind in VARIADIC:
            places = [place for place, (other, _) in enumerate(new.values()) if other == kind]
            if not places or (kind == Parameter.VAR_POSITIONAL and places != [position]):
                yield f"*{name} is gone or has moved"
        elif name not in new:
            yield f"{name} is gone"
        else:
            new_kind, new_default = new[name]
            stays = new_kind in BY_POSITION and list(new).index(name) == position
            if kind in BY_POSITION and not stays:
                yield f"{name} has moved"
            if kind in BY_NAME and new_kind not in BY_NAME:
                yield f"{name} is no longer a keyword"
            if default not in (None, new_default):
                yield f"the default of {name} was {default}, and is {new_default or 'gone'}"
    for name, (kind, default) in new.items():
        if name not in old and kind not in VARIADIC and default is None:
            yield f"{name} is new, and has no default"


@pytest.mark.parametrize(
    "new, is_broken",
    [
        (lambda a, b=1, new=0, *, c=2, **more: 0, False),
        (lambda a=0, b=1, c=2, **renamed: 0, False),
        (lambda a, new=0, b=1, *, c=2, **more: 0, True),
        (lambda renamed, b=1, *, c=2, **more: 0, True),
        (lambda a, /, b=1, *, c=2, **more: 0, True),
        (lambda a, *, b=1, c=2, **more: 0, True),
        (lambda a, b=None, *, c=2, **more: 0, True),
        (lambda a, b, *, c=2, **more: 0, True),
        (lambda a, b=1, *, c=2, new, **more: 0, True),
        (lambda a, b=1, *, c=2: 0, True),
    ],
)
def test_what_counts_as_breaking_a_call(new, is_broken):
    old = interface.parameters_of(lambda a, b=1, *, c=2, **more: 0)
    assert any(broken_calls(old, interface.parameters_of(new))) == is_broken


def shown_parameters(parameters, words):
    """The required parameters, and those that the docs name. Once an optional parameter is left
    out, later ones can only have been passed by keyword."""
    shown, is_by_keyword = {}, False
    for name, (kind, default) in parameters.items():
        if default is None or name in words:
            is_moved = is_by_keyword and kind == Parameter.POSITIONAL_OR_KEYWORD
            shown[name] = (Parameter.KEYWORD_ONLY if is_moved else kind), default
        else:
            is_by_keyword = True
    return shown


def test_signatures(release, today):
    names = release.call(interface.documented_names, release.root)
    assert {"classifiers.Predictor", "classifiers.Predictor.__call__"} <= set(names)
    for file in release.root.glob("configs/*.py"):
        names += release.call(interface.recipe_targets, file.stem)
    words = interface.documented_words(release.root)
    old, new = (version.call(interface.describe, names) for version in (release, today))
    faults = [f"{name} is gone" for name in names if name not in new]
    for name, (parameters, bases) in new.items():
        old_parameters, old_bases = old[name]
        faults += [f"{name} is no longer a {base}" for base in old_bases - bases]
        if old_parameters is not None and parameters is not None:
            shown = shown_parameters(old_parameters, words)
            faults += [f"{name}: {why}" for why in broken_calls(shown, parameters)]
        elif old_parameters is not None:
            faults.append(f"{name} can no longer be called")
    assert not faults, "\n".join(faults)


def broken_flags(old, new):
    for name, was in old.items():
        if not (now := new.get(name)):
            yield f"{name} is gone"
            continue
        for key in ("action", "nargs", "default"):
            if was[key] != now[key]:
                yield f"the {key} of {name} was {was[key]}, and is {now[key]}"
        if now["choices"] and not (was["choices"] and was["choices"] <= now["choices"]):
            yield f"{name} has lost choices"
    for name, now in new.items():
        if now["required"] and not old.get(name, {}).get("required"):
            yield f"{name} is now required"


def test_flags(release, today):
    old, new = release.call(interface.flags), today.call(interface.flags)
    words = interface.documented_words(release.root)
    old = {
        command: {flag: how for flag, how in flags.items() if type(flag) is int or flag in words}
        for command, flags in old.items()
    }
    assert "--resume" in old["train"]
    faults = [
        f"{name}: {why}" for name in old for why in broken_flags(old[name], new.get(name, {}))
    ]
    assert not faults, "\n".join(faults)


def test_scripts(release, today):
    old, new = ({file.name for file in v.root.glob("tools/[!_]*.py")} for v in (release, today))
    assert old <= new


def test_config_keys(release, today):
    for file in release.root.glob("configs/*.py"):
        overrides = release.call(interface.overrides_of, file.stem)
        assert "train.ema.period" in {text.partition("=")[0] for text in overrides}
        today.call(interface.load_recipe, file.stem, overrides)

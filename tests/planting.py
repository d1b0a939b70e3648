"""Plants code, interpolations and wrong types in each field of a stored file."""

import copy

from tests.helpers import command

SECRET = "hunter2-from-the-environment"
VARIABLE = "PLANTED_SECRET"
INTERPOLATION = f"${{oc.env:{VARIABLE}}}"
DROPPED = object()  # the field is removed
WRONG_TYPES = [None, True, -1, 0.5, 2**70, float("nan"), "text", [], [[1]], {"key": 1}, DROPPED]


def attacks(marker):
    """Values that would create `marker` or print the secret, if they entered a config."""
    call = {"_target_": "os.mkdir", "path": str(marker)}
    return [call, [call], INTERPOLATION, "\\" + INTERPOLATION, [INTERPOLATION], "${", "???"]


def fields(value, path=()):
    """The path of every value. A long list or mapping is represented by its first item."""
    if isinstance(value, dict | list | tuple):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        is_uniform = path[-1:] in [("model",), ("ema",), ("state",), ("best_scores",)]
        is_uniform |= not isinstance(value, dict) and (len(value) > 4 or "param_groups" in path)
        for key in keys[:1] if is_uniform else keys:
            yield (*path, key)
            yield from fields(value[key], (*path, key))


def planted(content, path, value):
    """A copy of `content` with `value` at `path`."""
    changed = list(content) if isinstance(content, tuple) else copy.copy(content)
    if len(path) > 1:
        changed[path[0]] = planted(content[path[0]], path[1:], value)
    elif value is DROPPED:
        del changed[path[0]]
    else:
        changed[path[0]] = value
    return changed


def assert_harmless(marker, case, *arguments):
    """The command works, or refuses as it does a user's mistake. Returns whether it worked."""
    try:
        result = command(*arguments)
    except Exception as error:
        raise AssertionError(f"{case}: {arguments[0]} raised {error!r}") from error
    assert not marker.exists(), case
    assert SECRET not in result.output and "Traceback" not in result.output, (case, result.output)
    assert result.code == 0 or "error: " in result.output, (case, result.output)
    return result.code == 0

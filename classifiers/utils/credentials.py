"""Keeps the secrets in a URI out of logs and saved configs."""

import re
from collections.abc import Iterable

from classifiers.utils.links import blank_queries, public_name, split_query

# This matches up to the last @, since a password may hold a space, / or @ unescaped.
_USER = re.compile(r"(?<=://)(?:[^\s/:]*:[^/\n]*@)?(?:\S*@)?")
_SECRET_NAME = r"[\w.-]*(?:pass|pwd|token|secret|key|sig)[\w.-]*"
_QUERY = re.compile(rf"(?i)((?:[?&;]|%3B){_SECRET_NAME}(?:=|%3D))[^&\s'\"]*")
# In a root, an @ may also be in a path, or follow the name of a user or a container.
_LOGIN = re.compile(r"://[^/@]*:[^@]*@|(?<!sftp)(?<!ssh)(?<!abfs)(?<!abfss)(?<!oci)://[^/@]*@")
NOT_IN_A_ROOT = (
    "A dataset's URL must not hold credentials, since runs and packs record it. Put them in the "
    "environment, ~/.aws or fsspec's configuration; see docs/buckets.md."
)


def has_credentials(root: str) -> bool:
    """Whether a URL holds a login or secret. An HTTP query is left to `public_name` to hide."""
    root = split_query(root)[0]
    return "://" in root and bool(_LOGIN.search(root) or _QUERY.search(root))


def hide_credentials(text: str, uris: Iterable[str] = ()) -> str:
    """Returns `text` without the users, passwords and secret parameters of the URIs in it.

    The parts of the passwords in `uris` are masked wherever they occur, since a library's error
    may quote one as a bad port or host.
    """
    override = re.fullmatch(r"""([\w.]+\.root=['"]?)(.*?)(['"]?)""", text)
    if override and not has_credentials(override[2]):
        return override[1] + public_name(override[2]) + override[3]
    text = _QUERY.sub(r"\1", blank_queries(_USER.sub("", text)))
    for user in (user for uri in uris for user in _USER.findall(uri)):
        for part in re.findall(r"\w+", user.partition(":")[2] or user):
            text = re.sub(rf"(?i)\b{part}\b", "***", text)
    return text

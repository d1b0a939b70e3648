"""Keeping the secrets in a URI out of logs and saved configs."""

import re

_USER = re.compile(r"(?<=://)\S*@")  # to the last @, since a password may hold / and @ unescaped
_QUERY = re.compile(
    r"(?i)((?:[?&;]|%3B)[\w.-]*(?:pass|pwd|token|secret|key|sig)[\w.-]*(?:=|%3D))[^&\s'\"]*"
)


def hide_credentials(text: str) -> str:
    """Without any URI's user and password, or the values of its secret parameters."""
    return _QUERY.sub(r"\1", _USER.sub("", text))

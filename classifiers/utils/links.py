"""Hides the secrets in download links, so that the links can be logged and saved.

A link's query may hold a signature or a token under any name. So only parameters that are known to
be harmless are ever shown or saved, and `hidden=DIGEST` stands for all the others. The whole link
is kept in the environment, where the processes that this one starts find it too.
"""

import hashlib
import os
import re
from urllib.parse import unquote

from classifiers.utils.errors import require

_WEB = re.compile(r"https?://", re.IGNORECASE)
_LINK_WITH_QUERY = re.compile(r"(https?://[^\s?]*\?)([^\s'\"]*)", re.IGNORECASE)
_HARMLESS = re.compile(
    r"download|dl|raw|export|inline|confirm|format|ref|rev|revision|v|version|versionid|generation"
    r"|alt|file|filename|name|path|split",
    re.IGNORECASE,
)
# The parts of a signature at Amazon, Google and Azure. They change when a link is renewed, and do
# not say which file is meant, so they are left out of the digest.
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid"
    r"|sig|s[eiprtv]|s[ipr][pr]|srt|ss|sk(oid|tid|[estv])",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"hidden=[0-9a-f]{12}")


def is_link(place: str) -> bool:
    return bool(_WEB.match(place))


def split_query(url: str) -> tuple[str, str]:
    """Splits an HTTP link before the `?` of its query. Any other URL is returned whole."""
    if not is_link(url):
        return url, ""
    address, mark, query = url.partition("#")[0].partition("?")
    return address, mark + query if query else ""


def public_name(place: str) -> str:
    """Returns `place` with the secrets of an HTTP link hidden. `whole_link` restores them."""
    if not is_link(place):
        return place
    address, query = split_query(place)
    parameters = [parameter for parameter in query[1:].split("&") if parameter]
    shown = list(filter(_may_be_shown, parameters))
    hidden = [parameter for parameter in parameters if parameter not in shown]
    if not hidden:
        return address + query if query else address.rstrip("/")
    lasting = sorted(part for part in hidden if not _SIGNATURE.fullmatch(part.partition("=")[0]))
    # A slow hash, so that a short password cannot be guessed from its digest.
    digest = hashlib.scrypt(
        os.fsencode("&".join(lasting)), salt=os.fsencode(address), n=2**13, r=8, p=1, dklen=6
    )
    name = f"{address}?{'&'.join([*shown, f'hidden={digest.hex()}'])}"
    os.environ[_variable(name)] = address + query
    return name


def whole_link(name: str) -> str:
    """Returns the link that `public_name` turned into `name`, in this process or its parent."""
    if not any(map(_PLACEHOLDER.fullmatch, split_query(name)[1][1:].split("&"))):
        return name
    require(
        _variable(name) in os.environ,
        f"{name} stands for a link whose query may hold a secret, and so was not saved. Give the "
        "whole link again as the dataset's root.",
    )
    return os.environ[_variable(name)]


def blank_queries(text: str) -> str:
    """Removes the query values that `public_name` would hide from every link in `text`."""

    def blank(parameter: str) -> str:
        key, equals, _ = parameter.partition("=")
        return parameter if _may_be_shown(parameter) else key + equals if equals else ""

    return _LINK_WITH_QUERY.sub(
        lambda link: link[1] + "&".join(map(blank, link[2].split("&"))), text
    )


def _may_be_shown(parameter: str) -> bool:
    key, _, value = parameter.partition("=")
    is_plain = re.fullmatch(r"[\w ./+-]*", unquote(value))  # and not a link with its own query
    return bool((_HARMLESS.fullmatch(key) and is_plain) or _PLACEHOLDER.fullmatch(parameter))


def _variable(name: str) -> str:
    return f"CLASSIFIERS_SECRET_LINK_{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"

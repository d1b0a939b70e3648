"""Turns the errors of storage drivers into errors that say whether the store was reached.

A cached copy may be used only if the store is unreachable, not if it refuses the request. So
`Unreachable` needs evidence: a network error, and no response. Only exception types and status
codes are examined. A driver's message is never parsed or shown, because it may quote a key or a
token.
"""

import errno
import re
import socket
import ssl
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from classifiers.utils.errors import UserError

BUSY_STATUSES = (429, 503)
_NO_ROUTE = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_NO_ROUTE |= {errno.EADDRNOTAVAIL}
_NO_CREDENTIALS = (
    "NoCredentialsError PartialCredentialsError CredentialRetrievalError TokenRetrievalError "
    "ProfileNotFound SSOError"
)
_WHERE_CREDENTIALS_ARE = (
    "Credentials come from the environment, ~/.aws or fsspec's configuration, and a signed link "
    "may need to be renewed; see docs/buckets.md."
)


class Missing(UserError):
    """The store says that there is no such object."""


class Refused(UserError):
    """The store answered with an error, or the request could not be made."""


class Busy(Refused):
    """The store asks to be called later."""


class Unreachable(UserError):
    """No answer came, or the connection broke."""


class Slow(Unreachable):
    """No answer came in time."""


class Answer(NamedTuple):
    """A server's error response. `code` is S3's name for the error, such as ExpiredToken."""

    status: int
    headers: Mapping[str, str]
    code: str = ""

    @property
    def retry_after(self) -> float | None:
        """How many seconds the server asks to wait. A date is compared with the server's clock."""
        if (value := self.headers.get("retry-after", "").strip()).isdecimal():
            return float(value)
        if not (then := _date(value)):
            return None
        now = _date(self.headers.get("date", "")) or datetime.now(UTC)
        return max(0.0, (then - now).total_seconds())


def answer_in(error: BaseException) -> Answer | None:
    """Returns the server's response inside a driver's error, or None if there was none."""
    # aiohttp's parser gives a code of 400 to its own errors, such as a body that was cut short.
    parser_errors = tuple(_types("aiohttp.http", "HttpProcessingError"))
    for cause in _causes(error):
        if isinstance(cause, parser_errors):
            continue
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            metadata, code = response.get("ResponseMetadata", {}), response.get("Error", {})
            if status := metadata.get("HTTPStatusCode"):
                name = re.fullmatch(r"[A-Za-z]{1,40}", str(code.get("Code") or ""))
                return Answer(status, metadata.get("HTTPHeaders", {}), name[0] if name else "")
        # aiohttp has `status`, gcsfs has `code`, and Azure, requests and httpx have `status_code`.
        for holder in (cause, response):
            for attribute in ("status", "status_code", "code"):
                status = getattr(holder, attribute, None)
                if isinstance(status, int):
                    return Answer(status, getattr(holder, "headers", None) or {})
    return None


def explain(error: BaseException, failure: str) -> UserError:
    """Returns the error to raise instead of a driver's. Its message starts with `failure`."""
    causes, answer = _causes(error), answer_in(error)
    status = answer.status if answer else None
    kind = f"HTTP {answer.status} {answer.code}".strip() if answer else type(causes[-1]).__name__

    def is_caused_by(*types: type) -> bool:
        return any(isinstance(cause, types) for cause in causes)

    if status in BUSY_STATUSES:
        return Busy(f"{failure}: the store is busy ({kind}). Run the same command again later.")
    if status in (401, 403) or is_caused_by(
        PermissionError, *_types("botocore.exceptions", _NO_CREDENTIALS)
    ):
        return Refused(
            f"{failure}: the credentials are missing or give no access ({kind}). "
            + _WHERE_CREDENTIALS_ARE
        )
    if status and status >= 500:
        return Refused(f"{failure}: the store failed ({kind}). Run the same command again later.")
    if not answer and is_caused_by(ssl.SSLError):
        return Refused(
            f"{failure}: no secure connection could be made ({kind}). Check the address, this "
            "machine's clock, and that it trusts the server's certificate."
        )
    is_cut_off = is_caused_by(
        ConnectionError,
        TimeoutError,
        socket.gaierror,
        *_types("aiohttp", "ClientConnectionError ClientPayloadError"),
    ) or any(isinstance(cause, OSError) and cause.errno in _NO_ROUTE for cause in causes)
    if is_cut_off and not answer:
        return (Slow if isinstance(error, TimeoutError) else Unreachable)(
            f"{failure}: the store is out of reach ({kind}). Check the network and the endpoint, "
            "such as AWS_ENDPOINT_URL, and run the same command again."
        )
    if status in (404, 410) or (not answer and isinstance(error, FileNotFoundError)):
        return Missing(f"{failure}: there is no such object or bucket.")
    # Such as S3's bare 400 for an expired token, and gcsfs's plain OSError for a 403.
    return Refused(
        f"{failure}: the request was refused ({kind}). The credentials may have expired or give "
        f"no access, or the address or region may be wrong. {_WHERE_CREDENTIALS_ARE}"
    )


def _causes(error: BaseException) -> list[BaseException]:
    """Returns the error and all that it wraps, including botocore's `error=` and requests' args."""
    causes = [error]
    for cause in causes:
        wrapped = (cause.__cause__, getattr(cause, "kwargs", {}).get("error"), *cause.args[:1])
        for inner in wrapped:
            if isinstance(inner, BaseException) and inner not in causes:
                causes.append(inner)
    return causes


def _types(module: str, names: str) -> list[Any]:
    """Returns the named exception types of `module`, or none if it was never imported."""
    library = sys.modules.get(module)
    return [getattr(library, name) for name in names.split()] if library else []


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)

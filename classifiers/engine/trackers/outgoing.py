"""Removes secrets from the config, and images from the report, before a tracker gets them."""

import contextlib
import json
import re
from typing import Any

import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf

from classifiers.config import dump_config, flatten
from classifiers.config.save import is_tracker_key
from classifiers.utils.credentials import hide_credentials

_SECRET_KEY = re.compile(r"(?i)(token|password|passwd|secret|(api|access|secret)_?key)$")
_HIDDEN = "<hidden>"
_LINK = re.compile(r"""(https?://[^\s/?<"']+)[/?][^\s<"']*""", re.IGNORECASE)
# Comments in pages/report.html. A user's text cannot imitate them, since the page escapes it.
_MARKED_PAGE = "<!-- private parts are marked -->"
_PRIVATE_PART = re.compile(r"<!-- private -->.*?<!-- /private -->", re.DOTALL)


def settings_of(cfg: DictConfig) -> dict[str, Any]:
    """A resolved config's values by dotted key, without credentials or environment variables."""
    text = dump_config(cfg)
    public = OmegaConf.create(_without_secrets(yaml.safe_load(text)))
    settings = {key: value for key, value in flatten(text).items() if not is_tracker_key(key)}
    for key, value in settings.items():
        if isinstance(value, str) and "${" in value and "oc.env" not in value:
            resolved = OmegaConf.select(public, key, throw_on_resolution_failure=False)
            resolved = list(resolved) if isinstance(resolved, ListConfig) else resolved
            with contextlib.suppress(TypeError):  # a group of keys
                value = json.loads(json.dumps(resolved))
        settings[key] = _without_credentials(value, key)
    return settings


def _without_credentials(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_without_credentials(item, key) for item in value]
    if not isinstance(value, str):
        return value
    return _HIDDEN if _SECRET_KEY.search(key) else without_link_paths(hide_credentials(value))


def _without_secrets(value: Any, key: str = "") -> Any:
    """A config in which no other key can resolve to a secret or an environment variable."""
    if isinstance(value, dict):
        return {name: _without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, key) for item in value]
    is_secret = isinstance(value, str) and (_SECRET_KEY.search(key) or "oc.env" in value)
    return _HIDDEN if is_secret else value


def without_link_paths(text: str) -> str:
    """Cuts each HTTP link down to its host, since a share link's path may be its password."""
    return _LINK.sub(r"\1/...", text)


def without_images(report: str) -> str | None:
    """The page without its images and their names. None for one that does not mark them, such as
    the report of an earlier release."""
    page = _PRIVATE_PART.sub("", report)
    return page if _MARKED_PAGE in page and "<img" not in page else None

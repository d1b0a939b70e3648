"""Reads what an exported file says about itself, in the format of any release."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .errors import UserError, require
from .images.deep import IntensityRange, as_range
from .images.framing import Framing
from .images.render import FILTERS
from .outputs import Output, outputs_of

NEWEST_FORMAT = 3


@dataclass(frozen=True)
class KnownImages:
    """An image is unknown if its features are further than `threshold` from all of `features`.

    Attributes:
        features: of a sample of the training images, as unit vectors.
        threshold: a cosine distance.
        declaration: bytes to append to the ONNX file, which make an image's features its last
            output. Protocol buffers merge messages that are joined in this way. The file itself
            does not declare that output, since programs count on the outputs that it has.
    """

    features: np.ndarray
    threshold: float
    declaration: bytes

    def distances(self, features: np.ndarray) -> np.ndarray:
        """Returns each row's cosine distance to the closest training image."""
        lengths = np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12)
        # Unlike `@`, einsum starts no threads, which would compete with the network's.
        similarities = np.einsum("if,kf->ik", features / lengths, self.features)
        return np.nan_to_num(1 - similarities.max(1), nan=2.0)

    def to_dict(self) -> dict[str, Any]:
        return {
            "threshold": self.threshold,
            "num_images": len(self.features),
            "features": base64.b64encode(self.features.astype("<f2").tobytes()).decode(),
            "declaration": base64.b64encode(self.declaration).decode(),
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "KnownImages":
        features = np.frombuffer(base64.b64decode(values["features"]), "<f2")
        return cls(
            features.reshape(values["num_images"], -1).astype(np.float32),
            float(values["threshold"]),
            base64.b64decode(values["declaration"]),
        )


@dataclass(frozen=True)
class Metadata:
    """How to prepare an image for a model, and how to read its scores."""

    task: str
    classes: list[str]
    outputs: list[Output]
    framing: Framing
    interpolation: str
    intensity_range: IntensityRange
    weights: str
    known: KnownImages | None


def read_metadata(texts: Mapping[str, str], name: str) -> Metadata:
    """Parses the metadata of the ONNX file `name`. Raises `UserError` if it is not ours."""
    require(
        "format_version" in texts and "image_size" in texts,
        f"{name} does not say how to prepare an image. Write it with `classifiers export`.",
    )

    def value(key: str, default: Any = None) -> Any:
        return json.loads(texts[key]) if key in texts else default

    try:
        require(
            value("format_version") <= NEWEST_FORMAT,
            f"{name} is from a later release. Upgrade classifiers-runtime.",
        )
        size, resize = (_shape(value(key)) for key in ("image_size", "resize"))
        task, classes = value("task", "single_label"), list(value("class_names"))
        if value("interpolation") not in FILTERS:
            raise ValueError("its interpolation is unknown")
        return Metadata(
            task,
            classes,
            outputs_of(task, classes, value("targets", []), value("calibration") or {}),
            Framing(size, resize, bool(value("squash")), bool(value("pad"))),
            value("interpolation"),
            as_range(value("intensity_range")),
            value("weights"),
            KnownImages.from_dict(value("unknown")) if "unknown" in texts else None,
        )
    except UserError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(f"The metadata of {name} is damaged ({error}). Export it again.") from error


def _shape(size: Any) -> tuple[int, int]:
    height, width = map(int, np.broadcast_to(size, 2))
    if min(height, width) < 1:
        raise ValueError("its image size is not positive")
    return height, width

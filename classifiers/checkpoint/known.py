"""`KnownImages`: what a model keeps of its training images, to tell which others are unknown."""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from torch.nn import functional as F

SHARE_REJECTED = 0.05  # of held-out known images


@dataclass(frozen=True)
class KnownImages:
    """An image is unknown if its features are further than `threshold` from all of `features`.

    Attributes:
        features: of a sample of the training images, as unit vectors in float16.
        threshold: a cosine distance.
    """

    features: torch.Tensor
    threshold: float

    @classmethod
    def fit(cls, training: torch.Tensor, held_out: torch.Tensor) -> "KnownImages":
        """With too few images `held_out`, each training image is held out from the others too."""
        known = cls(F.normalize(training.float()).half(), 0.0)
        distances = known.distances(held_out) if len(held_out) else torch.empty(0)
        if (len(distances) + 1) * SHARE_REJECTED < 1 and len(training) > 1:
            distances = torch.cat([distances, known.distances(training, nearest=2)])
        # The rank at which a further image of the same kind lies beyond with that probability.
        rank = min(math.ceil((len(distances) + 1) * (1 - SHARE_REJECTED)), len(distances))
        limit = float(distances.kthvalue(rank).values) if rank else 0.0
        return cls(known.features, limit + 1e-4)  # another batch or device rounds otherwise

    def distances(self, features: torch.Tensor, nearest: int = 1) -> torch.Tensor:
        similarities = F.normalize(features.float().cpu()) @ self.features.float().T
        return (1 - similarities.topk(nearest).values[:, -1]).nan_to_num(2.0)

    def is_unknown(self, features: torch.Tensor) -> torch.Tensor:
        return self.distances(features) > self.threshold

    @classmethod
    def from_dict(cls, content: "Mapping[str, Any] | KnownImages | None") -> "KnownImages | None":
        return cls(**content) if isinstance(content, Mapping) else content

    def to_json(self) -> str:
        data = base64.b64encode(safetensors.torch.save({"features": self.features}))
        return json.dumps({"features": data.decode(), "threshold": self.threshold})

    @classmethod
    def from_json(cls, text: str) -> "KnownImages":
        content = json.loads(text)
        tensors = safetensors.torch.load(base64.b64decode(content["features"]))
        return cls(tensors["features"], content["threshold"])

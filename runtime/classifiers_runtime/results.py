"""The results of a `Predictor`, and of the runtime's `Model`."""

from dataclasses import dataclass, field
from typing import Any

LABEL_SEPARATOR = ";"  # between an image's labels in one cell of a CSV file
_IMAGE_FIELDS = ("path", "error", "unknown")  # the fields that are not about one output


@dataclass
class Prediction:
    """The result for one image.

    Attributes:
        path: the image's path, or a description of an image that was passed in memory.
        classes: the most probable classes, best first. It is empty if the image is unreadable.
        probabilities: the probability of each of `classes`.
        error: why the image could not be read, or None.
        unknown: whether the image is unlike the training images. It is None unless the predictor
            was created with `reject_unknown=True`.
    """

    path: str
    classes: list[str] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    error: str | None = None
    unknown: bool | None = None

    @property
    def prediction(self) -> Any:
        """The most probable class, or None if the image is unreadable."""
        return self.classes[0] if self.classes else None

    @property
    def confidence(self) -> float | None:
        """The probability of `prediction`, or None if the image is unreadable."""
        return self.probabilities[0] if self.probabilities else None


@dataclass
class ThresholdedPrediction(Prediction):
    """The result for one image from a multi-label model or one with calibrated thresholds.

    Attributes:
        labels: the predicted classes. There may be none, and they need not be the most probable
            ones. All of them also appear in `classes`.
        least_confidence: the confidence of the least certain decision for this image.
    """

    labels: list[str] = field(default_factory=list)
    least_confidence: float | None = None

    @property
    def prediction(self) -> str:
        return LABEL_SEPARATOR.join(self.labels)

    @property
    def confidence(self) -> float | None:
        return self.least_confidence


@dataclass
class NumberPrediction(Prediction):
    """The result for one image from a model that predicts a number. It has no `classes`.

    Attributes:
        value: the number, in the units of the training labels. It is None if the image is
            unreadable.
        interval: the low and the high end of the prediction interval, if the model is calibrated.
    """

    value: float | None = None
    interval: tuple[float, float] | None = None

    @property
    def prediction(self) -> float | None:
        return self.value


@dataclass
class MultiOutputPrediction(Prediction):
    """The result for one image from a model with several outputs. It has no `classes` of its own.

    Attributes:
        outputs: each column's result, by its name. A 0/1 column has the classes `0` and `1`. It is
            empty if the image is unreadable.
    """

    outputs: dict[str, Prediction] = field(default_factory=dict)

    @property
    def prediction(self) -> dict[str, Any] | None:
        """Each column's class or value, or None if the image is unreadable."""
        return {name: result.prediction for name, result in self.outputs.items()} or None


def json_fields(result: Prediction) -> dict[str, Any]:
    """Returns a result as `classifiers predict` and the server write it in JSON."""
    image = {name: getattr(result, name) for name in _IMAGE_FIELDS}
    if isinstance(result, MultiOutputPrediction):
        outputs = {
            name: {key: value for key, value in json_fields(own).items() if key not in image}
            for name, own in result.outputs.items()
        }
        return image | {"outputs": outputs}
    if isinstance(result, NumberPrediction):
        return image | {"value": result.value, "interval": result.interval}
    return {"prediction": result.prediction, "confidence": result.confidence} | vars(result)

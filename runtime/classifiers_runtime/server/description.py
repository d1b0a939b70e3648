"""The OpenAPI description of /predict, which reads its body itself to enforce the limits."""

from typing import Any

from .uploads import FIELD


def _array(kind: str, text: str) -> dict[str, Any]:
    return {"type": ["array", "null"], "items": {"type": kind}, "description": text}


def _value(kind: str, text: str) -> dict[str, Any]:
    return {"type": [kind, "null"], "description": text}


_RESULT = {
    "path": _value("string", "The name that the file was sent with."),
    "error": _value("string", "Why the image could not be read."),
    "unknown": _value("boolean", "Whether the image is unlike the training images."),
    "prediction": _value("string", "The class, or several labels joined by semicolons."),
    "confidence": _value("number", "The probability of the prediction."),
    "classes": _array("string", "The most probable classes, best first."),
    "probabilities": _array("number", "The probability of each of `classes`."),
    "labels": _array("string", "The predicted classes, with several labels or thresholds."),
    "least_confidence": _value("number", "The confidence of the least certain decision."),
    "value": _value("number", "The predicted number."),
    "interval": _array("number", "The low and the high end of its prediction interval."),
    "outputs": _value("object", "With several outputs, these fields for each, by its name."),
}
_RESULTS = {"type": "array", "items": {"type": "object", "properties": _RESULT}}
_FILES = {"type": "array", "items": {"type": "string", "format": "binary"}}
_FORM = {"type": "object", "required": [FIELD], "properties": {FIELD: _FILES}}
_REFUSALS = {
    "400": "The form is malformed.",
    "401": "The header `Authorization: Bearer TOKEN` is missing or wrong.",
    "403": "The server has no token, and was not addressed as localhost.",
    "408": "The request was sent too slowly.",
    "413": "There are too many bytes or images, or every image has too many pixels.",
    "415": "The body is not multipart/form-data.",
    "422": "No image was sent, none could be read, or top_k is invalid.",
    "503": "The queue is full.",
}
PREDICT = {
    "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}},
    "responses": {
        "200": {"content": {"application/json": {"schema": _RESULTS}}},
        **{status: {"description": text} for status, text in _REFUSALS.items()},
    },
}

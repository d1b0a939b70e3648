"""Writes the README.md of a native export, which the Hugging Face hub shows as its model card."""

import json

from classifiers.deploy.restore import Restored
from classifiers.utils.sizes import in_words

_USAGE = {
    "timm": """\
import timm
from PIL import Image

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
scores = model(transform(Image.open("photo.jpg").convert("RGB"))[None])""",
    "transformers": """\
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

model = AutoModelForImageClassification.from_pretrained("FOLDER").eval()
processor = AutoImageProcessor.from_pretrained("FOLDER")
scores = model(**processor(Image.open("photo.jpg"), return_tensors="pt")).logits""",
}
_SCORES = {
    "single_label": "The scores are logits. Their softmax gives each class's probability.",
    "multi_label": "The scores are logits. The sigmoid of each gives that label's probability.",
    "regression": "The score is the predicted number, in the units of the training labels.",
    "multi_output": "The score for a column of numbers is in its units. That for a 0/1 column is a "
    "logit for a sigmoid. Those named `COLUMN=CLASS` are logits that share their column's softmax.",
}


def not_applied(restored: Restored) -> list[str]:
    """Returns what `Predictor` applies, but timm and transformers have no place for."""
    calibration = restored.card.calibration
    features = {
        "thresholds": calibration and calibration.thresholds,
        "prediction intervals": calibration and calibration.margins,
        "range of values for images of more than 8 bits": restored.intensity_range,
    }
    return [name for name, value in features.items() if value]


def model_card(restored: Restored, library: str) -> str:
    card, size = restored.card, in_words(restored.transform.size)
    paragraphs = [
        f"---\nlibrary_name: {library}\npipeline_tag: image-classification\n---",
        "# An image model trained with classifiers",
        f"It takes RGB images, which its preprocessing brings to {size} pixels. The licence of the "
        "pretrained weights that it started from also applies to it.",
        f"```python\n{_USAGE[library]}\n```",
        f"{_SCORES[card.task]} Their names are, in order:",
        _as_code(restored.classes),
    ]
    if missing := not_applied(restored):
        settings = card.calibration.to_dict() if card.calibration else {}
        paragraphs += [
            f"{library} does not apply the model's {' or '.join(missing)}, so your code must. The "
            "temperature is already in the weights.",
            _as_code(settings | {"intensity_range": restored.intensity_range}),
        ]
    return "\n\n".join(paragraphs) + "\n"


def _as_code(value: object) -> str:
    """One indented line of JSON, in which no name can be taken for Markdown."""
    return "    " + json.dumps(value)

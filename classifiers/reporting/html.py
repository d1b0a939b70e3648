"""Writes self-contained HTML pages. Jinja escapes all values, so users' text stays text."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from classifiers.data import ImageSource
from classifiers.data.images.render import scaled
from classifiers.reporting import charts
from classifiers.tasks import task_type
from classifiers.tasks.metrics import format_number, format_selected
from classifiers.utils.files import Place, write_text

THUMBNAIL_SIDE = 160


def write_page(path: Place, template: str, **values: Any) -> None:
    write_text(path, render(template, **values))


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = _percent
    environment.filters["count"] = "{:,}".format
    environment.filters["metric"] = format_number
    environment.filters["selected"] = format_selected
    environment.globals |= {"task_type": task_type, "scatter_chart": charts.scatter_chart}
    page = environment.get_template(template).render(values)
    return page.encode(errors="replace").decode()


def _percent(share: float | None) -> str:
    return "–" if share is None or math.isnan(share) else f"{share:.1%}"


def thumbnail(source: ImageSource, index: int, side: int = THUMBNAIL_SIDE) -> str:
    """Returns a small copy of the image as a data URI, which is empty if the file is unreadable."""
    try:
        picture, intensity_range = source.open(index), source.range_in_use
        picture = picture.ranged(intensity_range) if intensity_range else picture.legible()
        pixels = scaled(picture, min(1, side / max(picture.size)))
    except OSError:
        return "data:,"
    return data_uri(pixels)


def data_uri(pixels: np.ndarray, lossless: bool = False) -> str:
    stream, image_format = io.BytesIO(), "png" if lossless else "jpeg"
    Image.fromarray(pixels).save(stream, image_format, quality=85)
    return f"data:image/{image_format};base64,{base64.b64encode(stream.getvalue()).decode()}"

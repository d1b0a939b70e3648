"""Self-contained HTML pages. Jinja escapes every name, so names stay text."""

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
from classifiers.files import write_text

THUMBNAIL_SIDE = 160


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = _percent
    environment.filters["count"] = "{:,}".format
    page = environment.get_template(template).render(values)
    write_text(path, page.encode(errors="replace").decode())


def _percent(share: float | None) -> str:
    return "–" if share is None or math.isnan(share) else f"{share:.1%}"


def thumbnail(source: ImageSource, index: int) -> str:
    """The whole picture, small, as a data URI. An empty one if the file has gone."""
    try:
        picture, stated = source.open(index), source.range_in_use
        picture = picture.ranged(stated) if stated else picture.legible()
        pixels = scaled(picture, min(1, THUMBNAIL_SIDE / max(picture.size)))
    except OSError:
        return "data:,"
    return data_uri(pixels)


def data_uri(pixels: np.ndarray, lossless: bool = False) -> str:
    stream, form = io.BytesIO(), "png" if lossless else "jpeg"
    Image.fromarray(pixels).save(stream, form, quality=85)
    return f"data:image/{form};base64,{base64.b64encode(stream.getvalue()).decode()}"

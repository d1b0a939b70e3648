"""Receives the images of a request, within the limits. A file's name is only ever a label."""

import asyncio
import io

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from ..errors import UnreadableImage, UserError
from ..images import dicom_file, general
from ..images.jpeg_header import read_header
from ..images.picture import Picture, open_picture
from ..model import Model
from .limits import Limits

FIELD = "images"


class Upload:
    """One file of a request.

    Attributes:
        is_too_large: set by `open`, if the image has more than `max_pixels`.
    """

    def __init__(self, name: str, data: bytes, model: Model, max_pixels: int) -> None:
        self.name, self._data, self._model, self._max_pixels = name, data, model, max_pixels
        self.is_too_large = False

    def open(self) -> Picture:
        """Raises only `UnreadableImage`, so that no fault of one image fails the others."""
        try:
            width, height = _stated_size(self._data)
        except general.TooManyPixels:
            self.is_too_large = True
            raise
        if width * height > self._max_pixels:
            self.is_too_large = True
            raise UnreadableImage(
                f"{width} x {height} is beyond the limit of {self._max_pixels:,} pixels"
            )
        picture = open_picture(self._data)
        try:
            self._model.ranged(self.name, picture)
        except UserError as error:
            raise UnreadableImage(str(error)) from None
        return picture


def _stated_size(data: bytes) -> tuple[int, int]:
    """Returns an image's width and height without decoding it."""
    if header := read_header(data):
        return header.width, header.height
    if dicom_file.is_dicom(data):
        with dicom_file.parsed(io.BytesIO(data), ["Columns", "Rows"]) as dataset:
            return int(dataset.get("Columns") or 0), int(dataset.get("Rows") or 0)
    with general.opened(data) as image:
        return image.size


async def receive_uploads(request: Request, model: Model, limits: Limits) -> list[Upload]:
    """Reads the request's body. Raises `HTTPException` if it is past a limit or has no images."""
    how = f"Send multipart/form-data, with files in the field `{FIELD}`."
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, how)
    too_large = HTTPException(413, f"A request may have at most {limits.max_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limits.max_bytes:
        raise too_large
    received = 0

    async def receive() -> Message:  # a body in chunks states no length
        nonlocal received
        message = await request.receive()
        if (received := received + len(message.get("body", b""))) > limits.max_bytes:
            raise too_large
        return message

    try:
        async with asyncio.timeout(limits.max_upload_seconds):
            form = await Request(request.scope, receive).form(max_files=limits.max_images + 1000)
    except TimeoutError:
        seconds = limits.max_upload_seconds
        raise HTTPException(408, f"A request must be sent within {seconds} seconds.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The request ended too soon.") from None
    try:
        parts = form.getlist(FIELD)
        files = [part for part in parts if isinstance(part, UploadFile)]
        if len(files) > limits.max_images:
            raise HTTPException(413, f"A request may have at most {limits.max_images} images.")
        if not files or len(files) < len(parts):
            raise HTTPException(422, f"{how} The server opens no path and no URL.")
        return [
            Upload(file.filename or f"<image {n}>", await file.read(), model, limits.max_pixels)
            for n, file in enumerate(files)
        ]
    finally:
        await form.close()

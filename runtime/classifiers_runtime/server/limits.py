"""The limits on what a client may send. docs/serving.md states them for users."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Limits:
    """Each field is also an option of `classifiers-serve`."""

    max_bytes: int = field(default=32_000_000, metadata={"help": "the size of a request"})
    max_pixels: int = field(default=64_000_000, metadata={"help": "the pixels of an image"})
    max_images: int = field(default=32, metadata={"help": "the images in a request"})
    max_queue: int = field(default=64, metadata={"help": "the requests that are being handled"})
    max_upload_seconds: int = field(default=30, metadata={"help": "the time to send a request"})

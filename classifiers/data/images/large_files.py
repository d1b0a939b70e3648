"""Checks a very large file, and reserves memory for it, before it is read."""

from classifiers.data.images import budget
from classifiers.runtime.images import memory
from classifiers.runtime.images.general import has_image_signature
from classifiers.utils.errors import UnreadableImage


def admit_large_file(head: bytes, size: int, limit: int) -> None:
    """Waits until there is enough memory to read a large file.

    Args:
        head: the first `general.SIGNATURE_BYTES` of the file.
        size: the size of the file, in bytes.
        limit: the largest size that is allowed.

    Raises:
        UnreadableImage: if the file is over the limit, or does not start as an image does.
    """
    if size > limit:
        raise UnreadableImage(f"it has {size:,} bytes, over the limit of {limit:,}")
    if not has_image_signature(head):
        raise UnreadableImage("not an image")
    # Reserve the whole budget, so that the worker need not wait again while it holds the file.
    memory.claim(budget.TOTAL)

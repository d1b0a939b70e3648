"""Decodes image files into pixels. Training, evaluation and prediction share this decoder."""

from classifiers.data.images.picture import Picture, open_picture, read_file, read_image
from classifiers.data.images.render import Crop

__all__ = ["Crop", "Picture", "open_picture", "read_file", "read_image"]

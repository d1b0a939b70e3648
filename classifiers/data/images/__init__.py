"""Decodes image files into pixels. Training, evaluation and prediction share this decoder."""

from classifiers.data.images.picture import open_picture, read_file, read_image
from classifiers.runtime.images.picture import Picture
from classifiers.runtime.images.render import Crop

__all__ = ["Crop", "Picture", "open_picture", "read_file", "read_image"]

"""Recognising the folders of ImageNet and Food-101, and downloading Food-101."""

import os

from classifiers.data.storage.base import Storage
from classifiers.utils.errors import UserError, require

KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"


def is_food101(storage: Storage, root: str) -> bool:
    lists = [os.path.join(root, "meta", name) for name in ("train.txt", "test.txt")]
    return storage.is_folder(os.path.join(root, "images")) and any(map(storage.is_file, lists))


def download_food101(root: str) -> None:
    """Fetches the 5 GB archive through torchvision, which unpacks it as `food-101/`."""
    from torchvision.datasets import Food101

    parent, name = os.path.split(root)
    require(
        name == "food-101", f"To download Food-101, the root must end in food-101, unlike {root}."
    )
    try:
        Food101(parent, download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Could not download Food-101: {error}. Unpack food-101.tar.gz in {parent} yourself."
        ) from error

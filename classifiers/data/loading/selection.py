"""Rebuilds an evaluation loader around another dataset, such as a subset of its images."""

from typing import Any

from torch.utils.data import DataLoader, default_collate

from classifiers.data.loading.loader import EvalLoader, build_data_loader


def loader_like(loader: Any, dataset: Any) -> Any:
    """Builds an evaluation loader for `dataset` with the settings of `loader`.

    Returns None if `loader` is of a type that cannot be rebuilt.
    """
    if type(loader) not in (EvalLoader, DataLoader) or not loader.batch_size:
        return None
    collate = None if loader.collate_fn is default_collate else loader.collate_fn
    rebuilt = build_data_loader(
        dataset, loader.batch_size, loader.num_workers, training=False, collate_fn=collate
    )
    if isinstance(loader, EvalLoader):
        rebuilt.device, rebuilt.max_unreadable = loader.device, loader.max_unreadable
    return rebuilt

"""Lists the files that a benchmark reads, so that its results never overwrite one of them."""

from collections.abc import Iterator, Sequence

from omegaconf import OmegaConf

from classifiers.config import load_config
from classifiers.data.datasets.opening import DatasetOpener


def files_read(
    roots: Sequence[str], config_file: str | None, overrides: Sequence[str]
) -> Iterator[str]:
    if config_file:
        yield config_file
        cfg = load_config(config_file, overrides)
        yield cfg.train.init_checkpoint
        roots = [OmegaConf.select(cfg, "dataloader.train.dataset.root"), *roots]
    for catalog in map(DatasetOpener().open_catalog, filter(None, roots)):
        yield from catalog.sources()
        yield from catalog.image_files()

"""Measures the speed and the size of a run's model, for `compare`."""

from pathlib import Path
from typing import Any

from classifiers.checkpoint.store import FINAL
from classifiers.deploy.restore import restore
from classifiers.device import select_device
from classifiers.inference.speed import latency_ms
from classifiers.modeling.tuning import uses_channels_last
from classifiers.utils.errors import UserError
from classifiers.utils.sizes import shape_of


def footprint(run: Path) -> dict[str, Any]:
    """Returns the network's name, latency and size, or None for each if they cannot be measured.

    That is so if the run has no final weights, or if only its config can build the model.
    """
    try:
        saved = restore(run / FINAL)
    except UserError:
        return dict.fromkeys(("network", "latency_ms", "parameters", "megabytes"))
    device, card = select_device(), saved.card
    model = device.place(saved.model, uses_channels_last(None, device, saved.model, saved.run))
    weights = list(model.parameters())
    return {
        "network": card.network.name if card.network else None,
        "latency_ms": round(latency_ms(model, shape_of(saved.transform.size)), 2),
        "parameters": sum(weight.numel() for weight in weights),
        "megabytes": round(sum(weight.nbytes for weight in weights) / 1e6, 2),
    }

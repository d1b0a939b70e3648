"""Measuring several contenders fairly."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from itertools import count

from tqdm import tqdm

from classifiers.device import Device
from classifiers.device.distributed import start_maximum


@dataclass
class Contender:
    """`start(seed)` gives an endless generator that does a batch's work and yields its size.

    Attributes:
        prefetch: batches that it prepares ahead. They are used up before the clock starts.
        burst: batches that tend to finish together. The clock runs for whole bursts.
    """

    start: Callable[[int], Generator[int, None, None]]
    prefetch: int = 0
    burst: int = 1


@dataclass
class Speed:
    rounds: list[float]  # images a second

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1
        return "{:,.{d}f} ({:,.{d}f} to {:,.{d}f})".format(
            self.median, min(self.rounds), max(self.rounds), d=digits
        )

    def as_json(self) -> dict[str, object]:
        spread = {"min": min(self.rounds), "max": max(self.rounds), "rounds": self.rounds}
        return {"images_per_second": self.median, **spread}


def race(
    contenders: Mapping[str, Contender], device: Device, rounds: int, seconds: float
) -> dict[str, Speed]:
    """Takes turns, so that a drift in the machine's speed falls on all alike.

    Every turn has its own seed: on a large dataset, none finds its files cached by the one before.
    """
    speeds = {name: Speed([]) for name in contenders}
    turns = [name for _ in range(rounds) for name in contenders]
    with tqdm(turns, unit="turn", leave=False, disable=None) as bar:
        for seed, name in enumerate(bar):
            bar.set_description(name)
            speeds[name].rounds.append(_turn(contenders[name], seed, device, seconds))
            gc.collect()
            time.sleep(0.2)  # its workers wind down
    return speeds


def _turn(contender: Contender, seed: int, device: Device, seconds: float) -> float:
    with contextlib.closing(contender.start(seed)) as batches:
        for _ in range(max(contender.prefetch, 2)):
            next(batches)
        device.synchronize()
        images, start = 0, time.perf_counter()
        for done in count(1):
            images += next(batches)
            enough = done >= max(contender.prefetch, 2) and done % contender.burst == 0
            # Ranks stop together, or one would wait for another's gradients.
            if enough and start_maximum(int(time.perf_counter() - start >= seconds))()[0]:
                break
        device.synchronize()
        return images / (time.perf_counter() - start)

"""Times several implementations ("contenders") in alternating turns, for a fair comparison."""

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
    """One implementation to be timed.

    Attributes:
        start: takes a seed and returns an endless generator. Each step of the generator does one
            batch's work and yields the batch's size.
        prefetch: the number of batches that it prepares ahead. They are used up before the clock
            starts.
        burst: the number of batches that tend to finish together. Only whole bursts are timed.
    """

    start: Callable[[int], Generator[int, None, None]]
    prefetch: int = 0
    burst: int = 1


@dataclass
class Speed:
    rounds: list[float]  # images per second, in each round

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
    """Times each contender `rounds` times, for about `seconds` each time.

    The contenders take turns, so that a drift in the machine's speed affects all of them equally.
    Every turn has a different seed, so that on a large dataset it does not read files that the
    previous turn left in the page cache.
    """
    speeds = {name: Speed([]) for name in contenders}
    turns = [name for _ in range(rounds) for name in contenders]
    with tqdm(turns, unit="turn", leave=False, disable=None) as bar:
        for seed, name in enumerate(bar):
            bar.set_description(name)
            speeds[name].rounds.append(_turn(contenders[name], seed, device, seconds))
            gc.collect()
            time.sleep(0.2)  # lets the contender's workers stop
    return speeds


def _turn(contender: Contender, seed: int, device: Device, seconds: float) -> float:
    """Runs one contender once, and returns its speed in images per second."""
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

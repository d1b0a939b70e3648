"""The list of checks, and what a check answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from classifiers.errors import require, suggestion

OK, SKIPPED, WARNING, FAILED, HUNG, CRASHED = STATUSES = (
    "ok",
    "skipped",
    "warning",
    "failed",
    "hung",
    "crashed",
)
SETUP = (
    "In a clone, `make setup` builds an environment with all of it: then use .conda/bin/python. "
    "Elsewhere: `conda install -c conda-forge detectron2 pytorch torchvision`, and `pip install .` "
    "in a clone. docs/devices.md has the route for each kind of GPU."
)
_REPORT = "Please report this, with the file that --json writes."
_DRIVER = "Check the driver, and that PyTorch's build is for this device (docs/devices.md)."
_PEERS = (
    "NCCL_DEBUG=INFO and --json show the cause. The usual cures are NCCL_P2P_DISABLE=1, more "
    "shared memory, and NCCL_SOCKET_IFNAME=lo."
)


@dataclass
class Outcome:
    """`facts` go into the JSON, and so does `log`: a traceback, or a process's last output."""

    status: str
    summary: str
    fix: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    log: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status in (FAILED, HUNG, CRASHED)


def verdict(passed: object, summary: str, **facts: Any) -> Outcome:
    return Outcome(OK if passed else FAILED, summary, facts=facts)


@dataclass(frozen=True)
class Check:
    """
    Attributes:
        function: `module:name`. It takes a `Site`, and gives an `Outcome`.
        needs: the check without which this one would only fail for the same reason.
        fix: for a failure that names none of its own.
        seconds: its time limit.
    """

    name: str
    function: str
    needs: str | None
    fix: str = _REPORT
    seconds: int = 120


# The ranks connect in `collectives`. Before it each is alone, so a fault is known to be its own.
CHECKS = (
    Check("packages", ".installed:packages", None, SETUP),
    Check("hardware", ".installed:hardware", "packages", _DRIVER),
    Check("devices", ".installed:devices", "packages", _DRIVER),
    Check("libjpeg-turbo", ".installed:libjpeg_turbo", "packages"),
    Check("extension", ".installed:extension", "packages"),
    Check("cores", ".installed:cores", "devices"),
    Check("shared-memory", ".installed:shared_memory", None),
    Check("step", ".steps:step", "devices", f"{_DRIVER} {_REPORT}"),
    Check("copies", ".loading:copies", "devices"),
    Check("pixels", ".loading:pixels", "devices"),
    Check("compile", ".steps:compiled", "devices", "Leave train.compile off.", 300),
    Check("collectives", ".steps:collectives", "devices", _PEERS),
    Check("gradients", ".steps:gradients", "collectives"),
    Check("sync-bn", ".steps:sync_bn", "collectives", f"Leave train.sync_bn off. {_REPORT}"),
    Check("evaluation", ".runs:evaluation", "collectives"),
    Check("resume", ".runs:resume", "collectives"),
    Check("speed", ".speed:speed", "collectives", seconds=300),
)


def choose_checks(only: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Check]:
    """In the order in which they run, with those that they need."""
    names = [check.name for check in CHECKS]
    for name in (*only, *skip):
        known = f"{suggestion(name, names)} The checks are {', '.join(names)}."
        require(name in names, f"There is no check {name!r}.{known}")
    chosen = set(only or names) - set(skip)
    require(chosen, "--skip leaves no check to run.")
    for check in reversed(CHECKS):
        if check.name in chosen and check.needs:
            chosen.add(check.needs)
    return [check for check in CHECKS if check.name in chosen]

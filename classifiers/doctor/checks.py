"""The list of the doctor's checks, and `Outcome`, the result of one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from classifiers.utils.errors import require, suggestion

OK, SKIPPED, WARNING, FAILED, HUNG, CRASHED = STATUSES = (
    "ok",
    "skipped",
    "warning",
    "failed",
    "hung",
    "crashed",
)
SETUP = (
    "In a clone, run `make setup` to build a complete environment, and use .conda/bin/python. "
    "For another environment, run `conda install -c conda-forge detectron2 pytorch torchvision`, "
    "and then `pip install .` in a clone. docs/devices.md has the steps for each kind of GPU."
)
_REPORT = "Please report this, with the file that --json writes."
_DRIVER = "Check the driver, and that PyTorch's build is for this device (docs/devices.md)."
_PEERS = (
    "NCCL_DEBUG=INFO and --json show the cause. The usual cures are NCCL_P2P_DISABLE=1, more "
    "shared memory, and NCCL_SOCKET_IFNAME=lo."
)


@dataclass
class Outcome:
    """The result of a check on one rank.

    Attributes:
        status: one of `STATUSES`.
        summary: what was observed, for the user to read.
        fix: what the user can do about a problem.
        facts: measurements, for the JSON report.
        log: a traceback or the process's last output, for the JSON report.
    """

    status: str
    summary: str
    fix: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    log: str = ""

    @property
    def is_failure(self) -> bool:
        return self.status in (FAILED, HUNG, CRASHED)


def verdict(passed: object, summary: str, **facts: Any) -> Outcome:
    """Returns an outcome that is `OK` if `passed` is true, and `FAILED` otherwise."""
    return Outcome(OK if passed else FAILED, summary, facts=facts)


@dataclass(frozen=True)
class Check:
    """One of the doctor's checks.

    Attributes:
        name: its name in the report, and for --only and --skip.
        function: `module:name` of a function that takes a `CheckContext` and returns an `Outcome`.
        needs: a check that must pass first, because this one would fail for the same reason.
        fix: the advice to show if a failure brings none.
        seconds: its time limit.
    """

    name: str
    function: str
    needs: str | None
    fix: str = _REPORT
    seconds: int = 120


# The ranks first connect in `collectives`. Until then each works alone, so a failure can be traced
# to a single rank.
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
    """Returns the chosen checks and those that they need, in the order in which they run."""
    names = [check.name for check in CHECKS]
    for name in (*only, *skip):
        hint = f"{suggestion(name, names)} The checks are {', '.join(names)}."
        require(name in names, f"There is no check {name!r}.{hint}")
    chosen = set(only or names) - set(skip)
    require(chosen, "--skip leaves no check to run.")
    for check in reversed(CHECKS):
        if check.name in chosen and check.needs:
            chosen.add(check.needs)
    return [check for check in CHECKS if check.name in chosen]

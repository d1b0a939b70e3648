"""Runs the checks, prints a line for each, and gathers the results for a bug report."""

import contextlib
import dataclasses
import os
import platform
import re
import shutil
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from classifiers import __version__
from classifiers.doctor.checks import SKIPPED, STATUSES, Check, Outcome
from classifiers.doctor.ranks import Ranks

# The environment variables to report. They are matched by their whole name, so that no other
# variable, which might hold a secret, reaches a bug report.
_VARIABLES = re.compile(
    r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|ZE_AFFINITY_MASK|ONEAPI_DEVICE_SELECTOR"
    r"|HSA_OVERRIDE_GFX_VERSION|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|CUDA_LAUNCH_BLOCKING"
    r"|NCCL_(DEBUG|(P2P|IB|SHM)_DISABLE|P2P_LEVEL)|(NCCL|GLOO)_SOCKET_IFNAME"
    r"|(OMP|MKL)_NUM_THREADS|KMP_BLOCKTIME|THP_MEM_ALLOC_ENABLE"
)
_INDENT = 24


def examine(
    checks: Sequence[Check], device: str, processes: int, time_limit: int | None = None
) -> dict[str, Any]:
    """Runs the checks on `processes` ranks, prints their results, and returns the JSON report."""
    results: dict[str, Any] = {}
    # Maps each check that failed or could not run to the check whose failure is the cause.
    causes: dict[str | None, str] = {}
    with (
        tempfile.TemporaryDirectory(prefix="doctor-", ignore_cleanup_errors=True) as folder,
        contextlib.closing(Ranks(processes, device, Path(folder))) as ranks,
    ):
        for check in checks:
            print(f"{check.name:15}", end="", flush=True)
            start = time.monotonic()
            if cause := causes.get(check.needs):
                outcomes = [Outcome(SKIPPED, f"needs `{cause}` to pass")]
                causes[check.name] = cause
            else:
                outcomes = ranks.run(check.function, time_limit or check.seconds)
            worst = _worst(outcomes)
            if worst.is_failure:
                causes[check.name], worst.fix = check.name, worst.fix or check.fix
            _print(worst)
            results[check.name] = {
                "status": worst.status,
                "summary": worst.summary,
                "fix": worst.fix,
                "seconds": round(time.monotonic() - start, 1),
                "ranks": [dataclasses.asdict(outcome) for outcome in outcomes],
            }
    counts = Counter(result["status"] for result in results.values())
    tally = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])
    print(f"\n{'Not passed' if causes else 'Passed'}: {tally}.")
    report = {
        "doctor": __version__,
        "passed": not causes,
        "device": device,
        "processes": processes,
        "platform": platform.platform(),
        "environment": {k: v for k, v in sorted(os.environ.items()) if _VARIABLES.fullmatch(k)},
        "checks": results,
    }
    return _hide_home_folder(report)


def _worst(outcomes: list[Outcome]) -> Outcome:
    """Returns the worst outcome. Its summary names the ranks affected, unless all of them are."""
    worst = max(outcomes, key=lambda outcome: STATUSES.index(outcome.status))
    ranks = [str(rank) for rank, other in enumerate(outcomes) if other.status == worst.status]
    where = f"rank {', '.join(ranks)}: " if len(ranks) < len(outcomes) else ""
    return dataclasses.replace(worst, summary=where + worst.summary)


def _print(outcome: Outcome) -> None:
    width = max(shutil.get_terminal_size((100, 0)).columns - _INDENT, 40)
    text = f"{outcome.summary}\nFix: {outcome.fix}" if outcome.fix else outcome.summary
    lines = [
        line
        for paragraph in text.splitlines()
        for line in textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
    ]
    status = outcome.status.upper() if outcome.is_failure else outcome.status
    print(f"{status:9}" + f"\n{'':{_INDENT}}".join(lines), flush=True)


def _hide_home_folder(value: Any) -> Any:
    """Replaces the user's home folder, which tracebacks reveal, with `~` in every string."""
    if isinstance(value, dict):
        return {key: _hide_home_folder(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_hide_home_folder(item) for item in value]
    home = os.path.expanduser("~").rstrip("/")
    return value.replace(f"{home}/", "~/") if home and isinstance(value, str) else value

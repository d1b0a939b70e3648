"""Measures the time to accuracy against release f1a6b38 and other libraries, and prints a table.

DATA holds signs/, grocery/, imagenet-photos/ and cifar10-12k/ (or cifar10-12k.tar.gz). Each
measurement is a process of its own with an empty cache, and the two sides of a row take turns.
Finished measurements are kept in the --results file, so the same command continues where it
stopped. They are reused only for the same code, arguments and kind of machine.

Further arguments, such as train.epochs=10, go to both sides of every row that uses a recipe.
"""

import argparse
import compileall
import functools
import hashlib
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]
WORKLOADS = str(REPOSITORY / "benchmarks/workloads.py")
RELEASE = "f1a6b38"
ROOT_KEY = "dataloader.train.dataset.root"
# The keys that today's code needs to read each dataset as the release does.
DATASETS = {"signs": [], "grocery": ["dataloader.train.dataset.layout=leaf_folders"]}
HEADINGS = ("work", "against", "theirs", "ours", "our speed, as a multiple")

Figures = dict[str, Any]
Row = tuple[str, str, str, str, str]


class Bench:
    """Runs programs, and remembers what they measured."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.overrides, self.scratch = options, options.overrides, scratch
        self.results: Path = options.results
        lines = self.results.read_text().splitlines() if self.results.exists() else []
        self.finished = {entry["key"]: entry["figures"] for entry in map(json.loads, lines)}
        self.machine = {"cpu": cpu_name()} | self.run([WORKLOADS, "describe_machine"], timed=False)
        self.version = digest_of_code()
        self.has_network = False

    @functools.cached_property
    def release(self) -> Path:
        sys.path.insert(0, str(REPOSITORY))
        from tests.compat.versions import build_release

        (folder := self.scratch / RELEASE).mkdir()
        build_release(RELEASE, REPOSITORY, folder)
        compileall.compile_dir(folder / "classifiers", quiet=1)
        return folder

    def run(self, arguments: Sequence[str], code: Path = REPOSITORY, timed: bool = True) -> Figures:
        """Runs Python in an empty folder. Returns its costs, and the figures that it wrote."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            folder, start = Path(name), time.perf_counter()
            environment = os.environ | {
                "PYTHONPATH": str(code),
                "CLASSIFIERS_CACHE": f"{name}/cache",
            }
            command = [sys.executable, *arguments]
            with (
                open(folder / "log", "wb") as log,
                subprocess.Popen(command, cwd=name, env=environment, stdout=log, stderr=log) as job,
            ):
                _, status, usage = os.wait4(job.pid, 0)
            costs = {
                "seconds": time.perf_counter() - start,
                "cpu": usage.ru_utime + usage.ru_stime,
                "megabytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
            }
            if status:
                sys.exit(f"{' '.join(command)} failed:\n{(folder / 'log').read_text()[-3000:]}")
            figures = costs if timed else {}
            if (scores := folder / "run/eval.json").exists():
                figures["accuracy"] = json.loads(scores.read_text())["accuracy"]
            if (result := folder / "result.json").exists():
                figures |= json.loads(result.read_text())
            return figures

    def measure(self, side: str, arguments: Sequence[str], seed: int) -> Figures:
        """Runs a program of `ours`, of the `release` or of a `peer`, unless that has been done."""
        version = {"ours": self.version, "release": RELEASE}.get(side, side)
        key = json.dumps([self.machine, version, seed, *arguments])
        key = key.replace(str(self.scratch), "SCRATCH").replace(str(REPOSITORY), ".")
        if key not in self.finished:
            if not self.has_network and any(self.options.network in word for word in arguments):
                self.run([WORKLOADS, "warm_up", self.options.network])
                self.has_network = True
            print(f"Measuring {side}, seed {seed}: {' '.join(arguments)}", file=sys.stderr)
            figures = self.run(arguments, self.release if side == "release" else REPOSITORY)
            self.finished[key] = figures
            self.results.parent.mkdir(parents=True, exist_ok=True)
            with self.results.open("a") as file:
                print(json.dumps({"key": key, "figures": figures}), file=file)
        return self.finished[key]

    def train(self, side: str, recipe: str, root: Path, keys: Sequence[str], seed: int) -> Figures:
        command = ["-m", "classifiers", "train", "--config-file", recipe, f"{ROOT_KEY}={root}"]
        command += ["train.device=cpu", "train.output_dir=run", f"train.seed={seed}"]
        return self.measure(side, [*command, *keys, *self.overrides], seed)

    def in_turns(self, *sides: Callable[[int], Figures]) -> list[list[Figures]]:
        """Returns the figures of each side, for every seed."""
        turns = [[side(seed) for side in sides] for seed in self.options.seeds]
        return [list(figures) for figures in zip(*turns)]

    def data(self, name: str) -> Path:
        archive = self.options.data / f"{name}.tar.gz"
        for folder in (self.options.data, self.scratch):
            if (folder / name).is_dir():
                return folder / name
        if not archive.exists():
            sys.exit(f"error: {self.options.data} has no folder {name}. Choose other --rows.")
        shutil.unpack_archive(archive, self.scratch, filter="data")
        return self.scratch / name


def cpu_name() -> str:
    """Virtual machines often give only a brand, so the name includes bfloat16 support."""
    file = Path("/proc/cpuinfo")
    text = file.read_text() if file.exists() else ""
    name = re.search(r"model name\s*: (.+)", text)
    flags = sorted(set(re.findall(r"\b(?:avx512_|amx_)?bf16\b", text)))
    return f"{name[1] if name else platform.machine()} ({', '.join(flags) or 'no bfloat16'})"


def digest_of_code() -> str:
    digest = hashlib.sha256()
    for pattern in ("classifiers/**/*.py", "classifiers/**/*.c", "configs/**/*.py"):
        for file in sorted(REPOSITORY.glob(pattern)):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def spread(values: Sequence[float], form: str, unit: str) -> str:
    """The median, and the range if there are several values."""
    text = f"{statistics.median(values):{form}}{unit}"
    return f"{text} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else text


def cell(runs: list[Figures], shows_costs: bool) -> str:
    text = spread([run["seconds"] for run in runs], ",.1f", " s")
    if shows_costs:
        cpu, memory = (statistics.median(run[key] for run in runs) for key in ("cpu", "megabytes"))
        text += f", {cpu:,.1f} CPU seconds, {memory:,.0f} MB"
    if "accuracy" in runs[0]:
        text += "; " + ", ".join(f"{run['accuracy']:.1%}" for run in runs)
    return text


def compare(
    work: str, against: str, theirs: list[Figures], ours: list[Figures], shows_costs: bool = False
) -> Row:
    ratios = [other["seconds"] / own["seconds"] for other, own in zip(theirs, ours)]
    return (
        work,
        against,
        cell(theirs, shows_costs),
        cell(ours, shows_costs),
        spread(ratios, ".2f", "x"),
    )


def finetune(bench: Bench) -> Iterator[Row]:
    network = [f"model.model.name=hf/{bench.options.network}"]
    for name in bench.options.datasets:
        root, keys = bench.data(name), DATASETS.get(name, [])
        sides = bench.in_turns(
            functools.partial(bench.train, "release", "finetune", root, network),
            functools.partial(bench.train, "ours", "finetune", root, [*network, *keys]),
        )
        yield compare(f"`finetune` on `{name}`", f"`{RELEASE}`", sides[0], sides[1])


def fewshot(bench: Bench) -> Iterator[Row]:
    network = bench.options.network
    for name in bench.options.datasets:
        root, keys = bench.data(name), [f"model.model.name=hf/{network}", *DATASETS.get(name, [])]
        sides = bench.in_turns(
            functools.partial(bench.measure, "peer", [WORKLOADS, "plain_pass", network, str(root)]),
            functools.partial(bench.train, "ours", "fewshot", root, keys),
        )
        yield compare(f"`fewshot` on `{name}`", "one pass of transformers", sides[0], sides[1])


def cifar10(bench: Bench) -> Iterator[Row]:
    root = bench.data("cifar10-12k")
    theirs, ours = bench.in_turns(
        functools.partial(bench.train, "release", "cifar10", root, []),
        functools.partial(bench.train, "ours", "cifar10", root, []),
    )
    yield compare("`cifar10`", f"`{RELEASE}`", theirs, ours)


def head(bench: Bench) -> Iterator[Row]:
    """The same number of images in half as many classes shows how the time grows."""
    images = 10 * bench.options.classes

    def fit(side: str, classes: int, seed: int) -> Figures:
        tasks = "classifiers.modeling.tasks" if side == "release" else "classifiers.tasks"
        return bench.measure(
            side, [WORKLOADS, "fit_head", tasks, f"{classes}", f"{images}", f"{seed}"], seed
        )

    for classes in (bench.options.classes, bench.options.classes // 2):
        theirs, ours = bench.in_turns(
            *(functools.partial(fit, side, classes) for side in ("release", "ours"))
        )
        work = f"a head for {images:,} x 128 features and {classes:,} classes"
        yield compare(work, f"`{RELEASE}`", theirs, ours, shows_costs=True)


def training_steps(bench: Bench, device: str, batch_size: int, seconds: int) -> Iterator[Row]:
    """`benchmark-train` lets its loops take turns, once for each seed."""
    command = ["-m", "classifiers", "benchmark-train", "--config-file", "imagenet_r50"]
    command += ["--json", "result.json", "--rounds", str(len(bench.options.seeds))]
    command += ["--seconds", str(seconds), f"{ROOT_KEY}={bench.data('imagenet-photos')}"]
    command += ["dataloader.test=null", f"dataloader.train.total_batch_size={batch_size}"]
    figures = bench.measure("ours", [*command, f"train.device={device}", *bench.overrides], 0)
    speeds = {name: loop["rounds"] for name, loop in figures.items() if isinstance(loop, dict)}
    ours = speeds.pop("native")
    for name, theirs in speeds.items():
        yield (
            f"ResNet-50 steps from disk, on the {'CPU' if device == 'cpu' else 'GPU'}",
            "ours on a batch in memory" if name == "synthetic" else f"`{name}`",
            spread(theirs, ",.1f", " images/s"),
            spread(ours, ",.1f", " images/s"),
            spread([own / other for own, other in zip(ours, theirs)], ".2f", "x"),
        )


def resnet50(bench: Bench) -> Iterator[Row]:
    return training_steps(bench, "cpu", batch_size=16, seconds=5)


def gpu(bench: Bench) -> Iterator[Row]:
    if bench.machine["gpu"]:
        yield from training_steps(bench, "auto", batch_size=128, seconds=20)
    else:
        print("The GPU rows are left out, since PyTorch finds no GPU.", file=sys.stderr)


ROWS = {row.__name__: row for row in (finetune, fewshot, resnet50, cifar10, head, gpu)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("data", metavar="DATA", type=lambda path: Path(path).resolve())
    add("overrides", nargs="*", metavar="key=value")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--datasets", nargs="+", default=list(DATASETS), help="for finetune and fewshot")
    add("--network", default="facebook/dinov2-small", help="for finetune and fewshot")
    add("--classes", type=int, default=1000, help="for head")
    add("--results", type=Path, default=Path("output/time_to_accuracy.jsonl"))
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        compileall.compile_dir(REPOSITORY / "classifiers", quiet=1)
        bench = Bench(options, Path(scratch))
        rows = [row for name in options.rows for row in ROWS[name](bench)]
    machine = bench.machine
    print(
        f"{machine['cpu']}, {machine['instructions']}, {machine['cores']} cores, "
        f"{machine['threads']} threads, {machine['gpu'] or 'no GPU'}, PyTorch {machine['torch']}. "
        f"Seeds: {', '.join(map(str, options.seeds))}. "
        f"Overrides: {' '.join(options.overrides) or 'none'}.\n"
    )
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()

"""Classifies image files and writes the results, for `classifiers predict`."""

import contextlib
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from detectron2.utils import comm
from tqdm import tqdm

from classifiers.data.datasets.unlabelled import LooseImages
from classifiers.data.loading.unreadable import are_too_many
from classifiers.data.storage.pack import pack_files
from classifiers.deploy.decoding import ClassDecoder
from classifiers.deploy.dividing import stream_together
from classifiers.deploy.explaining import heatmap_files, write_heatmap
from classifiers.deploy.predictor import Predictor
from classifiers.deploy.writer import Writer
from classifiers.device.distributed import gather_all
from classifiers.outputs import claim
from classifiers.runtime.results import Prediction
from classifiers.utils.errors import require
from classifiers.utils.files import atomic_write
from classifiers.utils.logs import log_nowhere, log_to_console


@dataclass(frozen=True)
class PredictOptions:
    """The arguments of `classifiers predict`, whose `--help` describes them."""

    checkpoint: str
    config_file: str | None
    overrides: list[str]
    inputs: list[str]
    output: Path | None
    explain: Path | None
    explain_target: str | None
    overwrite: bool
    top_k: int | None
    probabilities: bool
    max_unreadable: float
    ema: bool
    device: str
    batch_size: int
    workers: int | None
    reject_unknown: bool
    flip_averaging: bool
    intensity_range: str | None


def predict_files(args: PredictOptions, form: str) -> None:
    """Writes a prediction for each image. `form` is `table`, `csv` or `json`.

    In a job of several processes, all must call it, and the first one writes.

    Raises:
        UserError: if too many images are unreadable. The others' results are written first.
    """
    is_main = comm.is_main_process()
    with log_to_console(sys.stderr) if is_main else log_nowhere():
        images = LooseImages(args.inputs)
    require(len(set(gather_all(len(images)))) == 1, "The inputs changed while they were listed.")
    paths = list(map(images.path, range(len(images))))
    places = list(map(os.path.abspath, paths)) if args.explain else []  # some may be URLs
    heatmaps = heatmap_files(args.explain, places, args.inputs) if args.explain else []
    kinds = dict.fromkeys(heatmaps, "heatmap")
    kinds |= {args.output: "predicted classes"} if args.output else {}
    packs = [file for name in args.inputs for file in pack_files(Path(name).expanduser())]
    inputs = [args.checkpoint, args.config_file, *args.inputs, *packs]
    outputs = claim(kinds, args.overwrite, inputs, paths) if is_main else {}
    names = ("ema", "device", "batch_size", "reject_unknown", "flip_averaging", "intensity_range")
    options = {name: getattr(args, name) for name in names}
    options["num_workers"] = args.workers
    predictor = Predictor(args.checkpoint, args.config_file, args.overrides, **options)
    require(
        predictor.classes or not (args.probabilities and form == "csv"),
        f"{args.checkpoint} names no classes, to title the columns with. Use --format json.",
    )
    decoder = predictor.decoder
    has_classes = any(isinstance(output, ClassDecoder) for output in decoder.outputs)
    require(
        has_classes or not (args.probabilities or args.top_k),
        f"{args.checkpoint} predicts only numbers, so --top-k and --probabilities have no meaning. "
        "For prediction intervals, run `classifiers calibrate` on it.",
    )
    logit, output = predictor.heatmap_subject(args.explain_target) if heatmaps else (None, None)
    is_wide = form == "table" and len(decoder.outputs) > 1
    top_k, counts = args.top_k or (1 if form == "csv" or is_wide else 3), Counter[str]()
    stream = stream_together(predictor, images, sys.maxsize if args.probabilities else top_k)
    if not is_main:
        with log_to_console(sys.stderr):  # each rank names the images that it cannot read
            deque(stream, maxlen=0)
        return
    print(f"Using {predictor.restored} of {args.checkpoint}", file=sys.stderr)

    def results() -> Iterator[Prediction]:
        bar = tqdm(stream, total=len(images), leave=False, disable=None, unit=" images")
        for index, result in enumerate(bar):
            counts.update(unreadable=result.error is not None, unknown=bool(result.unknown))
            if heatmaps and result.error is None:
                explained = predictor.explained_logit(result, output) if logit is None else logit
                write_heatmap(outputs[heatmaps[index]], predictor, images, index, explained)
            yield result
        require(counts["unreadable"] < len(images), "None of the inputs is a readable image.")

    target = (
        atomic_write(outputs[args.output], text=True)
        if args.output
        else contextlib.nullcontext(sys.stdout)
    )
    with log_to_console(sys.stderr), target as file:
        write = getattr(Writer(file, decoder, predictor.weights, top_k, args.probabilities), form)
        write(results() if args.output else list(results()))  # the screen waits for the bar
    if args.output or args.explain or counts.total():
        failed, where = counts["unreadable"], f" into {args.output}" if args.output else ""
        verb = "Classified" if has_classes else "Predicted"
        parts = [f"{verb} {len(images) - failed:,} images{where}", f"{failed:,} unreadable"]
        parts += [f"{counts['unknown']:,} unknown"] if args.reject_unknown else []
        parts += [f"heatmaps in {args.explain}"] if args.explain else []
        print("; ".join(parts), file=sys.stderr)
    require(
        not are_too_many(counts["unreadable"], len(images), args.max_unreadable),
        f"{counts['unreadable']:,} of {len(images):,} images are unreadable, more than the limit "
        f"of {args.max_unreadable:.0%}. The results of the others were written. To accept that, "
        "raise --max-unreadable.",
    )

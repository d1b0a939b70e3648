"""`do_test`: scoring given weights, for `--eval-only`."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from classifiers.checkpoint import open_checkpoint
from classifiers.data.contrast import warn_of_lost_contrast
from classifiers.data.splits import inputs_of
from classifiers.device import ipex
from classifiers.device.distributed import on_main
from classifiers.engine.folder import RunFolder
from classifiers.engine.hooks import Tracking, build_trackers
from classifiers.engine.job import Job
from classifiers.engine.memory import AdvisingTester
from classifiers.engine.resolve import resolve_evaluation
from classifiers.engine.resume import latest_checkpoint
from classifiers.engine.signals import handling
from classifiers.errors import require
from classifiers.modeling.build import build_model, check_model
from classifiers.modeling.tuning import uses_channels_last
from classifiers.modeling.weights import load_weights, network_of


def do_test(
    job: Job, latest_of_run: bool = False, overrides: Sequence[str] = (), overwrite: bool = False
) -> dict[str, Any]:
    """The network is the checkpoint's, unless `overrides`, those of the command line, name one."""
    options, folder, initial = job.options, job.folder, job.options.init_checkpoint
    trackers = build_trackers(options.trackers)
    if latest_of_run:
        weights = on_main(lambda: latest_checkpoint(folder.checkpoints))
        require(
            weights,
            f"There is no checkpoint in {folder.path} to score. Set train.output_dir to the "
            "run's folder, or drop --resume and set train.init_checkpoint=FILE.",
        )
    else:
        weights = on_main(lambda: open_checkpoint(initial)) if initial else None

    names_network = any(text.startswith("model.model.name=") for text in overrides)
    cfg, card, test = resolve_evaluation(job.cfg, weights, keep_network=names_network)
    files, images = inputs_of(test)
    files += [job.config_file, weights.origin if weights else None]
    on_main(lambda: folder.claim_for_scoring(overwrite, files, images))
    test.place(job.device)
    test.log("Scoring", "test")
    on_main(lambda: warn_of_lost_contrast(test.dataset))
    model = build_model(card, weights, cfg.model)
    check_model(model, card, test.image_sizes)
    layout = uses_channels_last(
        options.channels_last, job.device, model, weights.run if weights else None
    )
    models = [job.device.place(model, job.use_ipex or layout).eval()]
    if weights and weights.ema:
        models.append(copy.deepcopy(model))
        load_weights(models[1], weights.ema, "the EMA weights")
    if job.use_ipex:
        models = [ipex.optimize_for_inference(net, job.test_precision) for net in models]
    for net in models if options.compile else ():
        job.device.compile(network_of(net))

    notes: dict[str, Any] = {"weights": weights.origin if weights else cfg.model.model.name}
    curves = []
    if weights and weights.progress:
        notes["iteration"] = weights.progress.iteration
        curves = RunFolder(os.path.dirname(weights.origin)).read_metrics(
            before=notes["iteration"] + 1
        )
    evaluator = cfg.dataloader.evaluator
    tracking = Tracking(trackers, folder.path, cfg, kind="eval")
    tracking.settings |= notes
    with handling(job.stop), tracking.running(job.stop.received):
        tracking.open()
        scoring = folder.path, job.test_precision, job.stop.received
        tester = AdvisingTester(test, evaluator, card, *scoring)
        results = tester.score(*models)
        on_main(lambda: folder.begin_scoring(job.config_text))
        on_main(lambda: tester.write(results | notes))
        on_main(lambda: tester.report(curves))
    return results

"""`do_test` evaluates existing weights, for `--eval-only`."""

import copy
import functools
import os
from collections.abc import Sequence
from typing import Any

from classifiers.checkpoint import open_checkpoint
from classifiers.data.datasets.contrast import warn_of_lost_contrast
from classifiers.data.splits import inputs_of, open_test_split
from classifiers.device import ipex
from classifiers.device.distributed import on_main
from classifiers.engine.folder import RunFolder
from classifiers.engine.hooks import Tracking, build_trackers
from classifiers.engine.job import Job
from classifiers.engine.launch.signals import handling
from classifiers.engine.memory import AdvisingTester
from classifiers.engine.resume import latest_checkpoint
from classifiers.engine.setup.resolve import resolve_evaluation
from classifiers.modeling.build import build_model, check_model
from classifiers.modeling.tuning import uses_channels_last
from classifiers.modeling.weights import load_weights, network_of
from classifiers.utils.credentials import hide_credentials
from classifiers.utils.errors import require


def do_test(
    job: Job, latest_of_run: bool = False, overrides: Sequence[str] = (), overwrite: bool = False
) -> dict[str, Any]:
    """Evaluates a model, writes the results and returns its scores. All ranks must call it.

    Args:
        latest_of_run: use the output folder's latest checkpoint, not `train.init_checkpoint`.
        overrides: the command line's. The checkpoint chooses the network unless they name one.
    """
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
    cfg, card, test = resolve_evaluation(
        job.cfg, weights, keep_network=names_network, opener=job.opener
    )
    files, images = inputs_of(test)
    files += [job.config_file, weights.origin if weights else None]
    on_main(lambda: folder.claim_for_scoring(overwrite, files, images))
    test.place(job.device)
    test.log("Scoring", "test")
    on_main(lambda: warn_of_lost_contrast(test.dataset))
    model = build_model(card, weights, cfg.model)
    check_model(model, card, test.image_sizes)
    channels_last = uses_channels_last(
        options.channels_last, job.device, model, weights.run if weights else None
    )
    models = [job.device.place(model, job.use_ipex or channels_last).eval()]
    if weights and weights.ema:
        models.append(copy.deepcopy(model))
        load_weights(models[1], weights.ema, "the EMA weights")
    if job.use_ipex:
        models = [ipex.optimize_for_inference(net, job.test_precision) for net in models]
    for net in models if options.compile else ():
        job.device.compile(network_of(net))

    metadata: dict[str, Any] = {
        "weights": hide_credentials(weights.origin) if weights else cfg.model.model.name
    }
    curves = []
    if weights and weights.progress:
        metadata["iteration"] = weights.progress.iteration
        curves = RunFolder(os.path.dirname(weights.origin)).read_metrics(
            before=metadata["iteration"] + 1
        )
    evaluator = cfg.dataloader.evaluator
    tracking = Tracking(trackers, folder.path, cfg, kind="eval")
    tracking.settings |= metadata
    with handling(job.stop), tracking.running(job.stop.received):
        tracking.open()
        scoring = folder.path, job.test_precision, job.stop.received
        open_test = functools.partial(open_test_split, cfg.dataloader.test, test)
        tester = AdvisingTester(test, evaluator, card, *scoring, open_test)
        results = tester.score(*models)
        metadata |= tester.score_test(*models)
        on_main(lambda: folder.begin_scoring(job.config_text))
        on_main(lambda: tester.write(results | metadata))
        on_main(lambda: tester.report(curves))
    return results

"""`do_test`: scoring given weights, for `--eval-only`."""

import copy
import logging
import os
from typing import Any

from classifiers.device import ipex
from classifiers.device.distributed import on_main
from classifiers.engine import datasets, models
from classifiers.engine.folder import RunFolder
from classifiers.engine.inference import Tester
from classifiers.engine.job import Job
from classifiers.engine.signals import handling
from classifiers.errors import UserError, require
from classifiers.files import write_text
from classifiers.modeling.weights import load_weights

logger = logging.getLogger(__name__)


def do_test(job: Job, latest_of_run: bool = False) -> dict[str, Any]:
    cfg, options, device = job.cfg, job.options, job.device
    require(datasets.has_evaluation(cfg), "The config needs dataloader.test and .evaluator.")
    weights = on_main(lambda: _find_weights(job, latest_of_run))
    if changes := models.adopt_preprocessing(cfg, models.inherited_preprocessing(cfg, weights)):
        logger.warning(f"The preprocessing is not that of the weights: {'; '.join(changes)}.")

    origin = os.path.dirname(weights["origin"]) if weights else None
    is_own = origin is not None and os.path.realpath(origin) == os.path.realpath(job.folder.path)
    if job.folder.holds_run() and not is_own:
        logger.warning(
            f"These are not the weights of the run in {job.folder.path}, whose eval.json, "
            "predictions.csv and report.html they will replace. train.output_dir keeps them apart."
        )

    classes, outputs = models.classes_of_weights(cfg, weights, datasets.classes_in_test_data(cfg))
    recorded = weights or {}
    device.seed(recorded.get("seed", options.seed or 0))
    loader = datasets.build_test_loader(cfg, device, classes, recorded.get("dataset", {}))
    logger.info(f"Scoring:    {datasets.describe(loader)}")
    model = models.build_model(cfg, outputs, weights)
    models.check_outputs(model, classes, loader)
    nets = [job.place(model).eval()]
    if recorded.get("ema"):
        nets.append(copy.deepcopy(model))
        load_weights(nets[1], recorded["ema"], "the EMA weights")
    if job.use_ipex:
        nets = [ipex.optimize_for_inference(net, job.test_precision) for net in nets]
    for net in nets if options.compile else ():
        device.compile(models.network_of(net))

    facts = {key: recorded[key] for key in ("iteration",) if key in recorded}
    facts["weights"] = recorded.get("origin") or cfg.model.model.name
    with handling(job.stop):
        tester = Tester(job, loader, recorded | {"class_names": classes})
        results = tester(*nets, **facts)
        on_main(lambda: _describe_evaluation(job, tester, recorded))
    return results


def _describe_evaluation(job: Job, tester: Tester, recorded: dict[str, Any]) -> None:
    if not job.folder.holds_run():
        write_text(job.folder.path / "config.yaml", job.config_text)
    is_ours = "iteration" in recorded
    run = RunFolder(os.path.dirname(recorded["origin"])) if is_ours else None
    tester.report(run.read_metrics(before=recorded["iteration"] + 1) if run else [])


def _find_weights(job: Job, latest_of_run: bool) -> dict[str, Any] | None:
    if not latest_of_run:
        return models.read_weights(job.options.init_checkpoint)
    if not (latest := job.folder.checkpoints.latest()):
        raise UserError(
            f"There is no checkpoint in {job.folder.path} to score. Set train.output_dir to the "
            "run's folder, or drop --resume and set train.init_checkpoint=FILE."
        )
    return latest[1] | {"origin": str(latest[0])}

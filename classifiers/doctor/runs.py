"""Checks of whole passes over all ranks: evaluating, and stopping and resuming a run."""

import signal
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from detectron2.config import LazyCall
from detectron2.utils import comm
from torch.nn import functional as F

from classifiers.data import EvalTransform, ImageDataset, build_data_loader
from classifiers.device.distributed import gather_all
from classifiers.doctor.checks import Outcome, verdict
from classifiers.doctor.samples import distance, photos, small_model
from classifiers.doctor.site import Site
from classifiers.engine.job import Job, prepare_job, read_config
from classifiers.engine.launch import Rank
from classifiers.engine.train import do_train
from classifiers.engine.trainer import Hook
from classifiers.errors import Stopped
from classifiers.evaluation import ClassificationAcc, evaluate

_MAX_LOSS_ERROR = 0.02  # leaves room for TF32
_MAX_RESUME_ERROR = 0.02  # on a GPU, whose kernels may add in any order
_STEPS, _STOP_AT = 8, 2


def evaluation(site: Site) -> Outcome:
    device, model = site.join(), small_model()
    dataset = ImageDataset(str(photos(site)), "val", EvalTransform(32))
    images = torch.stack([dataset[index][0] for index in range(len(dataset))])
    labels = torch.tensor(dataset.labels.tolist())
    with torch.no_grad():
        model.model[-1].weight *= 100  # type: ignore[index, operator]  # so that images differ
        logits = model.eval().logits(images)
    losses = F.cross_entropy(logits, labels, reduction="none").numpy()
    accuracy = int((logits.argmax(1) == labels).sum()) / len(labels)

    loader, evaluator = build_data_loader(dataset, 4, training=False), ClassificationAcc()
    loader.device = device
    scores = evaluate(device.place(model), loader, evaluator)
    if (scored := evaluator.predictions.indices.tolist()) != list(range(len(dataset))):
        return verdict(False, f"of the images 0 to {len(dataset) - 1}, it scored {scored}")
    error = float(np.abs(evaluator.predictions.losses - losses).max())
    summary = (
        f"each of {len(dataset)} images is scored once; accuracy {scores['accuracy']:.1%} against "
        f"the CPU's {accuracy:.1%}, and losses within {error:.1g}"
    )
    passed = error <= _MAX_LOSS_ERROR and scores["accuracy"] == accuracy
    return verdict(passed, summary, error=error)


def job_for(site: Site, recipe: str, overrides: Sequence[str], hooks: Sequence = ()) -> Job:
    """A shipped recipe, on the sample photos and all ranks."""
    site.join()
    cfg = read_config(recipe, overrides)
    cfg.dataloader.train.dataset.root = str(photos(site))
    cfg.train.device, cfg.train.hooks = site.device_name, list(hooks)
    return prepare_job(cfg, Rank(site.rank, site.world_size, site.rank, site.world_size))


class Interrupt(Hook):
    """One rank gets SIGTERM, as from a scheduler."""

    def after_step(self) -> None:
        if self.trainer.iter == _STOP_AT and comm.get_rank() == comm.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)


def resume(site: Site) -> Outcome:
    def train(name: str, *hooks: object) -> Path:
        overrides = f"""model.model.options.width=8 model.mixup=0.2 dataloader.train.batch_size=4
            train.max_iter={_STEPS} train.eval_period=0 train.checkpointer.period=0
            train.amp.enabled=false train.tf32=false train.cudnn_benchmark=false""".split()
        overrides.append(f"train.output_dir={site.folder / name}")
        (site.folder / name).mkdir(exist_ok=True)
        do_train(job_for(site, "demo", overrides, hooks), should_resume=True)
        return gather_all(site.folder / name / "model_final.pth")[0]  # once it is written

    try:
        train("resumed", LazyCall(Interrupt)())
        return verdict(False, "the run did not stop at SIGTERM")
    except Stopped as stop:
        stopped = _weights(stop.saved)
    resumed, straight = _weights(train("resumed", LazyCall(Interrupt)())), _weights(train("whole"))
    error = distance(resumed, straight, stopped)
    found = f"differs by {error:.2%} from" if error else "ends bit for bit as"
    summary = f"a run that is stopped by SIGTERM and resumed {found} an unbroken one"
    limit = 0 if site.device().kind == "cpu" else _MAX_RESUME_ERROR
    return verdict(error <= limit, summary, error=error)


def _weights(checkpoint: str | Path) -> torch.Tensor:
    tensors = torch.load(checkpoint, "cpu", weights_only=True)["model"].values()
    return torch.cat([tensor.flatten() for tensor in tensors if tensor.is_floating_point()])

"""Checks evaluation, and stopping and resuming a training run, on all ranks together."""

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
from classifiers.doctor.context import CheckContext
from classifiers.doctor.samples import distance, photos, small_model
from classifiers.engine.job import Job, prepare_job, read_config
from classifiers.engine.launch.launcher import Rank
from classifiers.engine.train import do_train
from classifiers.engine.trainer import Hook
from classifiers.evaluation import ClassificationAcc, evaluate
from classifiers.utils.errors import Stopped

_MAX_LOSS_ERROR = 0.02  # leaves room for TF32
_MAX_RESUME_ERROR = 0.02  # on a GPU, whose kernels may add in any order
_STEPS, _STOP_AT = 8, 2


def evaluation(context: CheckContext) -> Outcome:
    """Checks that every image is scored exactly once, and that the scores match the CPU's."""
    device, model = context.join(), small_model()
    dataset = ImageDataset(str(photos(context)), "val", EvalTransform(32))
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


def job_for(
    context: CheckContext, recipe: str, overrides: Sequence[str], hooks: Sequence = ()
) -> Job:
    """Prepares a job that runs a shipped recipe on the sample photos, on all ranks."""
    context.join()
    cfg = read_config(recipe, overrides)
    cfg.dataloader.train.dataset.root = str(photos(context))
    cfg.train.device, cfg.train.hooks = context.device_name, list(hooks)
    return prepare_job(
        cfg, Rank(context.rank, context.world_size, context.rank, context.world_size)
    )


class Interrupt(Hook):
    """Sends SIGTERM to the last rank during training, as a job scheduler would."""

    def after_step(self) -> None:
        if self.trainer.iter == _STOP_AT and comm.get_rank() == comm.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)


def resume(context: CheckContext) -> Outcome:
    """Checks that a run that is stopped and resumed ends with the weights of an unbroken run."""

    def train(name: str, *hooks: object) -> Path:
        overrides = f"""model.model.options.width=8 model.mixup=0.2 dataloader.train.batch_size=4
            train.max_iter={_STEPS} train.eval_period=0 train.checkpointer.period=0
            train.amp.enabled=false train.tf32=false train.cudnn_benchmark=false""".split()
        overrides.append(f"train.output_dir={context.folder / name}")
        (context.folder / name).mkdir(exist_ok=True)
        do_train(job_for(context, "demo", overrides, hooks), should_resume=True)
        return gather_all(context.folder / name / "model_final.pth")[0]  # once it is written

    try:
        train("resumed", LazyCall(Interrupt)())
        return verdict(False, "the run did not stop at SIGTERM")
    except Stopped as stop:
        stopped = _weights(stop.saved)
    resumed, uninterrupted = (
        _weights(train("resumed", LazyCall(Interrupt)())),
        _weights(train("whole")),
    )
    error = distance(resumed, uninterrupted, stopped)
    comparison = f"differs by {error:.2%} from" if error else "ends bit for bit as"
    summary = f"a run that is stopped by SIGTERM and resumed {comparison} an unbroken one"
    limit = 0 if context.device().kind == "cpu" else _MAX_RESUME_ERROR
    return verdict(error <= limit, summary, error=error)


def _weights(checkpoint: str | Path) -> torch.Tensor:
    tensors = torch.load(checkpoint, "cpu", weights_only=True)["model"].values()
    return torch.cat([tensor.flatten() for tensor in tensors if tensor.is_floating_point()])

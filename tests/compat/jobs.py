"""What a user does, for `Version.call`. Each job imports the code that its process was given."""

import contextlib
import hashlib
import io
import signal
from pathlib import Path


def command(arguments):
    from classifiers.cli import main

    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        code = main([str(argument) for argument in arguments])
    return code, output.getvalue()


def stopped_command(arguments, steps, in_evaluation):
    """Gets SIGTERM after so many steps, or in the evaluation that follows them.

    It watches through torch's global hooks, so that the config stays as a user's would be.
    """
    import torch
    from torch.nn.modules.module import register_module_forward_hook
    from torch.optim.optimizer import register_optimizer_step_post_hook

    done, sent = 0, False

    def count(optimizer, *_):
        nonlocal done
        done += not isinstance(optimizer, torch.optim.LBFGS)  # which fits the head beforehand

    def stop(*_):
        nonlocal sent
        if not sent and done >= steps and torch.is_grad_enabled() != in_evaluation:
            sent = True
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(count), register_module_forward_hook(stop):
        return command(arguments)


def predict(checkpoint, images, config_file=None, ema=False):
    """The probability of each class for each image."""
    from classifiers import Predictor

    predictor = Predictor(checkpoint, config_file, ema=ema, device="cpu")
    return {
        (result.path, name): probability
        for result in predictor(images, top_k=len(predictor.classes))
        for name, probability in zip(result.classes, result.probabilities)
    }


def unknown_images(checkpoint, images):
    """Whether each image is flagged as unlike the training images."""
    from classifiers import Predictor

    predictor = Predictor(checkpoint, device="cpu", reject_unknown=True)
    return {result.path: result.unknown for result in predictor(images)}


def read_dataset(root, split):
    """The path, the classes, the label and a hash of the pixels of each image."""
    from classifiers.data import ImageDataset

    dataset = ImageDataset(root, split)
    samples = (dataset[index] for index in range(len(dataset)))
    return [
        (
            dataset.path(index),
            dataset.classes,
            str(label),
            hashlib.sha1(image.tobytes()).hexdigest(),
        )
        for index, (image, label) in enumerate(samples)
    ]


def catalog_fingerprint(root, keys):
    """The fingerprint of all names, labels and splits, which a run records."""
    from classifiers.data import ImageDataset

    return ImageDataset(root, "all", **keys).catalog.fingerprint


def has_extension():
    import classifiers

    return any(Path(classifiers.__file__).parent.rglob("_resize*.so"))

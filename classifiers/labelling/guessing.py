"""Guesses each image's class from the names of the classes alone, with a text and image model."""

from collections.abc import Sequence
from contextlib import closing
from copy import copy

import numpy as np
import torch

from classifiers.data import EvalTransform, ImageSource, build_data_loader
from classifiers.device import Device
from classifiers.inference.loop import readable_batches, run_batches
from classifiers.modeling.providers import hub
from classifiers.runtime.images.deep import IntensityRange

MODEL = "hf/google/siglip-base-patch16-224"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def guess_classes(
    source: ImageSource,
    indices: np.ndarray,
    classes: Sequence[str],
    device: Device,
    intensity_range: IntensityRange,
) -> dict[int, str]:
    """Returns the class whose name suits each of these images best."""
    with hub.quiet_transformers() as transformers:
        folder = hub.config_file(MODEL).parent
        hub.weight_files(MODEL)
        for name in _TOKENIZER_FILES:
            hub.find(MODEL, name)
        model = transformers.SiglipModel.from_pretrained(folder).to(device.torch).eval()
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    # SigLIP was trained on lower-case texts, all padded to the same length.
    texts = [f"a photo of a {name.replace('_', ' ').replace('-', ' ').lower()}" for name in classes]
    length = model.config.text_config.max_position_embeddings
    tokens = tokenizer(
        texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
    )["input_ids"].to(device.torch)
    encoded = run_batches(lambda part: model.text_model(part).pooler_output, tokens.split(64))
    names = torch.nn.functional.normalize(torch.cat([vectors for _, vectors in encoded]))

    def best_classes(batch: tuple[torch.Tensor, torch.Tensor]) -> list[int]:
        images = batch[0].to(device.torch) / 127.5 - 1
        return (model.vision_model(images).pooler_output @ names.T).argmax(1).tolist()

    size, source = model.config.vision_config.image_size, copy(source)
    source.transform = EvalTransform(size, "bicubic", squash=True, intensity_range=intensity_range)
    loader = build_data_loader(source, 8, training=False)
    with closing(readable_batches(loader, indices, "first guesses")) as batches:
        return {
            index: classes[number]
            for batch, numbers in run_batches(best_classes, batches)
            for index, number in zip(batch.indices, numbers)
        }

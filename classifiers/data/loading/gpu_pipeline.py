"""The `gpu` pipeline: the host reads files, and the device decodes, crops, resizes and flips.

Nothing here depends on the kind of device, so the same code also runs on a CPU.
"""

import functools
import io
import logging
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.io import ImageReadMode, decode_jpeg

from classifiers.data.images import Crop, Picture
from classifiers.data.images.picture import TurboJpegPicture
from classifiers.data.images.render import render_stored
from classifiers.data.loading.batch import Batch
from classifiers.data.loading.threaded import BatchPlan, Slots, one_by_one
from classifiers.data.transforms.geometry import Transform
from classifiers.device import Device
from classifiers.runtime.images.colour import Region
from classifiers.runtime.images.picture import GIANT_PIXELS, ORIENTATIONS, JpegPicture
from classifiers.runtime.images.render import stored_box
from classifiers.utils.sizes import Size, shape_of

logger = logging.getLogger(__name__)

_PIXELS_PER_CALL = 128_000_000  # limits the device memory that decoded images take
_BYTES_PER_BATCH = 500_000_000  # limits the crops that the host decodes and holds for the device
# PyTorch's antialiasing kernel keeps its filter in shared memory (UpSampleBilinear2d.cu). A bicubic
# filter fits up to a reduction of 47 times on NVIDIA's GPUs, and 31 times with AMD's wider warps.
_MAX_REDUCTION = 30
_OVERSAMPLING = 8  # a first step down to this multiple of the output's size adds no visible blur


@dataclass
class _Sample:
    """What the host has prepared for one image of a batch."""

    jpeg: JpegPicture | None  # set if the device is to decode the image
    orientation: int
    region: Region
    shape: tuple[int, int]  # the output's height and width, before EXIF rotation
    flip: bool
    rng: random.Random
    pixels: torch.Tensor | None = None  # the 3 x h x w crop, if the host decoded it


def plan_on_device(
    slots: Slots, transform: Transform, size: Size, device: Device
) -> BatchPlan[Batch]:
    """Plans a batch: threads read the files and choose the crops, and the device does the rest."""
    samples: dict[int, _Sample] = {}
    output_shape = shape_of(size)
    has_decoder = device.jpeg_decoder is not None and _decoder_works(device)

    def load(slot: int, on_host: bool = not has_decoder) -> None:
        def prepare(index: int) -> None:
            picture = slots.source.open(index).ranged(transform.intensity_range)
            rng = random.Random(slots.step.seeds[slot])
            crop = transform.crop(*picture.size, rng)
            left, top, right, bottom = map(round, stored_box(picture, crop.box))
            left, top = min(left, picture.width - 1), min(top, picture.height - 1)
            region = left, top, max(right, left + 1), max(bottom, top + 1)
            height, width = transform.fitted(picture, output_shape)
            shape = (width, height) if picture.orientation > 4 else (height, width)
            sample = _Sample(None, picture.orientation, region, shape, crop.flip, rng)
            if picture.width * picture.height > GIANT_PIXELS:
                pixels = np.empty((3, *shape), np.uint8)
                render_stored(picture, Crop(region), pixels, transform.interpolation, 2)
                sample.pixels = torch.from_numpy(pixels)
            elif on_host or type(picture) is not TurboJpegPicture:
                max_bytes = _BYTES_PER_BATCH // len(slots.indices)
                sample.pixels = _crop_on_host(picture, region, max_bytes, transform, shape)
            else:
                sample.jpeg = picture
            samples[slot] = sample

        slots.fill(slot, prepare)

    def decode_and_draw(group: list[int], images: torch.Tensor) -> None:
        for slot, decoded in zip(group, _decode([samples[slot].jpeg for slot in group], device)):
            if decoded is None:
                del samples[slot]
                load(slot, on_host=True)
            else:
                left, top, right, bottom = (sample := samples.pop(slot)).region
                images[slot] = _draw(
                    sample, decoded[:, top:bottom, left:right], transform, output_shape
                )

    def finish() -> Batch:
        shape = (len(slots.indices), 3, *output_shape)
        images = torch.empty(shape, dtype=torch.uint8, device=device.torch)
        for group in _groups({slot: s.jpeg for slot, s in sorted(samples.items()) if s.jpeg}):
            decode_and_draw(group, images)
        for slot, sample in samples.items():
            images[slot] = _draw(sample, device.upload(sample.pixels), transform, output_shape)
        return slots.batch(images)

    return one_by_one(load), len(slots.indices), finish


def _crop_on_host(
    picture: Picture, region: Region, max_bytes: int, transform: Transform, shape: tuple[int, int]
) -> torch.Tensor:
    """Decodes a crop on the host.

    A crop of more than `max_bytes` is resized at once to save memory, in the same way as the device
    would have resized it.
    """
    pixels = picture.region(region, 1)
    if pixels.nbytes <= max(max_bytes, 3 * shape[0] * shape[1]):
        return torch.from_numpy(np.array(pixels)).permute(2, 0, 1)
    planes = (torch.from_numpy(np.array(pixels[None, :, :, channel])) for channel in range(3))
    return torch.cat([_resize(plane, transform, shape) for plane in planes])


def _groups(pictures: dict[int, JpegPicture]) -> list[list[int]]:
    """Splits the slots into groups that are small enough to decode in one call."""
    groups: dict[int, list[int]] = {}
    pixels = 0
    for slot, picture in pictures.items():
        pixels += picture.width * picture.height
        groups.setdefault(pixels // _PIXELS_PER_CALL, []).append(slot)
    return list(groups.values())


def _decode_files(files: list[bytes], device: Device) -> list[torch.Tensor]:
    data = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
    # torchvision's decode_jpegs_cuda.cpp allocates on the current stream but writes on a stream of
    # its own, without waiting. It also turns every error into a plain RuntimeError, so only the
    # text tells that memory ran out.
    try:
        return device.allocate_apart(
            lambda: decode_jpeg(data, ImageReadMode.RGB, device.jpeg_decoder)
        )
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error)) from error
        raise


@functools.cache
def _decoder_works(device: Device) -> bool:
    """Tries the device's decoder on a valid image, since torchvision may be built without it."""
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "JPEG")
    try:
        _decode_files([file.getvalue()], device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        logger.warning(
            f"The device cannot decode JPEG files, so the host does: {str(error).splitlines()[0]}. "
            "Install a torchvision that has the decoder, or set dataloader.pipeline=cpu."
        )
        return False
    return True


@functools.cache
def _warn_once_of_rejection(device: Device) -> None:
    logger.warning(
        f"The JPEG decoder of the {device.kind} device rejected an image. Such images go to the "
        "host's decoder, one at a time. If there are many, dataloader.pipeline=cpu is faster."
    )


def _decode(pictures: list, device: Device) -> list[torch.Tensor | None]:
    """Decodes JPEGs on the device, and gives None for each that its decoder rejects.

    One bad image fails the whole call, so a list that fails is halved and tried again.
    """
    try:
        return list(_decode_files([picture.data for picture in pictures], device))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        if len(pictures) == 1:
            _warn_once_of_rejection(device)
            return [None]
    half = len(pictures) // 2
    return _decode(pictures[:half], device) + _decode(pictures[half:], device)


def _resize(pixels: torch.Tensor, transform: Transform, shape: tuple[int, int]) -> torch.Tensor:
    """Resizes with antialiasing. On a GPU, a very large reduction takes several steps."""
    resize = functools.partial(F.interpolate, mode=transform.interpolation, antialias=True)
    image = pixels[None].float()
    while not image.is_cpu and (between := _intermediate_shape(image.shape[2:], shape)):
        image = resize(image, between)
    return resize(image, shape)[0].clamp_(0, 255).round_().to(torch.uint8)


def _intermediate_shape(current: Sequence[int], final: Sequence[int]) -> list[int] | None:
    """Returns the shape to resize to next, or None if one step can reach `final`."""
    sides = list(zip(current, final))
    if all(side <= _MAX_REDUCTION * goal for side, goal in sides):
        return None
    return [
        max(math.ceil(side / _MAX_REDUCTION), min(side, _OVERSAMPLING * goal))
        for side, goal in sides
    ]


def _draw(
    sample: _Sample, pixels: torch.Tensor, transform: Transform, output_shape: tuple[int, int]
) -> torch.Tensor:
    """Resizes a crop, turns it upright, and then flips, pads and augments it."""
    image = _resize(pixels, transform, sample.shape)
    transpose, mirror, flip_vertically = ORIENTATIONS[sample.orientation]
    image = image.transpose(1, 2) if transpose else image
    if axes := [axis for axis, flip in ((1, flip_vertically), (2, mirror != sample.flip)) if flip]:
        image = image.flip(axes)
    if transform.pad:
        rows, columns = output_shape[0] - image.shape[1], output_shape[1] - image.shape[2]
        image = F.pad(image, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
    return transform.augment(image.contiguous(), sample.rng) if transform.augments else image

"""The data loaders and the evaluator that all recipes start from."""

from detectron2.config import LazyCall as L
from omegaconf import OmegaConf

from classifiers.data import EvalTransform, ImageDataset, TrainTransform, build_data_loader
from classifiers.evaluation import ClassificationAcc

dataloader = OmegaConf.create(flags={"allow_objects": True})

# None means the value that comes with the pretrained weights, or else the default in the comment.
dataloader.image_size = None  # 224; one number for a square, or [height, width]
dataloader.crop_ratio = None  # 0.875: resize to 256, then take the centre 224
dataloader.interpolation = None  # bilinear
dataloader.squash = None  # false; true stretches the whole image instead of cropping it
dataloader.pad = None  # false; true keeps the whole image and its shape
dataloader.intensity_range = None  # for more than 8 bits: [low, high], or "image" for per-image
dataloader.train_image_size = "${.image_size}"
dataloader.pipeline = "cpu"  # or gpu: where training images are decoded and resized

dataloader.train = L(build_data_loader)(
    dataset=L(ImageDataset)(
        root="${oc.env:DETECTRON2_DATASETS,datasets}/photos",
        split="train",
        transform=L(TrainTransform)(
            size="${....train_image_size}",
            interpolation="${....interpolation}",
            scale=(0.08, 1.0),
            ratio=(3 / 4, 4 / 3),
            flip=0.5,
        ),
    ),
    total_batch_size=256,
    batch_size=None,
    num_workers=None,
    seed="${oc.select:train.seed,null}",
    pipeline="${..pipeline}",
    training=True,
)

dataloader.test = L(build_data_loader)(
    dataset=L(ImageDataset)(
        root="${...train.dataset.root}",
        split=None,
        transform=L(EvalTransform)(
            size="${....image_size}",
            interpolation="${....interpolation}",
            crop_ratio="${....crop_ratio}",
            squash="${....squash}",
        ),
    ),
    batch_size=64,
    num_workers=None,
    training=False,
)

dataloader.evaluator = L(ClassificationAcc)()

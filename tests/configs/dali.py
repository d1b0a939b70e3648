from detectron2.config import LazyCall as L
from detectron2.utils import comm
from nvidia.dali import fn, pipeline_def
from nvidia.dali.plugin.pytorch import DALIClassificationIterator

from classifiers.data import PipelineLoader

from .tiny import dataloader, lr_multiplier, model, optimizer, train


def dali_iterator(root, auto_reset):
    @pipeline_def(batch_size=16, num_threads=1, device_id=None, seed=1)
    def pipeline():
        shard = dict(shard_id=comm.get_rank(), num_shards=comm.get_world_size())
        data, labels = fn.readers.file(
            file_root=f"{root}/train", random_shuffle=True, name="files", **shard
        )
        images = fn.resize(fn.decoders.image(data), size=[16, 16])
        return fn.transpose(images, perm=[2, 0, 1]), labels

    return DALIClassificationIterator(pipeline(), reader_name="files", auto_reset=auto_reset)


dataloader.test.dataset.root = "${train.data}"
dataloader.train = L(PipelineLoader)(
    iterator=L(dali_iterator)(root="${train.data}", auto_reset=False)
)
train.data = ""

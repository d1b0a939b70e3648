from detectron2.config import LazyCall as L

from classifiers import get_config
from tests.parts import Faults, FaultyAcc, RecordBatches, tiny_net

_demo = get_config("demo")
model, dataloader, train = _demo.model, _demo.dataloader, _demo.train
optimizer, lr_multiplier = _demo.optimizer, _demo.lr_multiplier

model.model = L(tiny_net)(num_classes=None)
dataloader.image_size = 16
dataloader.train.total_batch_size = 12
dataloader.test.batch_size = 7
dataloader.evaluator = L(FaultyAcc)()
train.max_iter = 30
train.log_period = 4
train.hooks = [L(Faults)(), L(RecordBatches)()]

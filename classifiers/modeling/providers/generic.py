"""What a provider offers, and how that is done for any `nn.Module`."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from classifiers.checkpoint import Preprocessing
from classifiers.checkpoint.contents import Weights
from classifiers.errors import UserError, require
from classifiers.sizes import GivenSize, shape_of

# Heads that only add to the training loss, such as Inception's.
AUXILIARY = re.compile(r"(^|\.)(AuxLogits|aux\d|aux_head|aux_classifier)(\.|$)")
_BLOCK = re.compile(r".*?(^|[._])\d+\.")
_USUAL_SIZE = 224
LAYER_NORMS = (nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class FineTuning:
    """What the `finetune` recipe takes for a family of networks. `parameter_groups` says more.

    Attributes:
        lr: of the head.
        beta1, beta2: AdamW's.
        fit_head: start a new head from the one that is fitted on the frozen features.
    """

    lr: float
    backbone_lr_factor: float
    depth_decay: float
    layer_decay: float
    freeze_below: float
    weight_decay: float
    fit_head: bool
    beta1: float = 0.9
    beta2: float = 0.999
    clip_grad_norm: float | None = None


CONVOLUTIONAL = FineTuning(1e-2, 0.1, 0.25, 1.0, 0.02, 0.05, False)
TRANSFORMER = FineTuning(5e-4, 0.1, 1.0, 0.85, 0.0, 0.05, True, 0.7, 0.95, 1.0)


class Provider:
    """The methods that take a name are for subclasses to implement. The rest suit any network."""

    def has_name(self, name: str) -> bool:
        return False

    def has_made(self, network: nn.Module) -> bool:
        return False

    def build(
        self,
        name: str,
        pretrained: bool | str,
        image_size: GivenSize | None,
        zero_init_residual: bool,
        arguments: dict[str, Any],
    ) -> nn.Module:
        raise NotImplementedError

    def architecture(self, name: str) -> dict[str, Any] | None:
        """The settings that `build` has to look up, unless they are among its arguments."""
        return None

    def download(self, name: str, pretrained: bool | str) -> tuple[str, Weights] | None:
        """The title and the content of the published weights, unless `build` has loaded them."""
        return None

    def preprocessing(self, name: str, pretrained: bool | str) -> Preprocessing:
        """That of the published weights; without them, any input size that the network fixes."""
        return Preprocessing()

    def imagenet_subset(self, name: str) -> str | None:
        """timm's name for the classes of the published weights, if they are ImageNet's."""
        return None

    def head(self, network: nn.Module, image_size: GivenSize | None = None) -> list[str]:
        """The layers that give the logits: the one that runs last, and any that go with it."""
        layers = weight_layers(network)
        last = _layers_run(network, layers, image_size or _USUAL_SIZE)[-1:]
        declared = declared_head(network)
        return declared if set(last) <= set(declared) else last

    def features(self, network: nn.Module, images: torch.Tensor, head: list[str]) -> torch.Tensor:
        """What the head is given, averaged over any positions: N x features."""
        seen: list[torch.Tensor] = []
        name = next(name for name in head if not AUXILIARY.search(name))
        layer = network.get_submodule(name)
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            network(images)
        require(seen, f"The network never calls its head, {name}. Name the layer in model.head.")
        features = seen[-1].movedim(-1, 1) if isinstance(layer, nn.Linear) else seen[-1]
        return features.flatten(2).mean(2) if features.dim() > 2 else features

    def layer_groups(self, network: nn.Module) -> dict[str, int]:
        """The depth of each parameter by its name, from 0 at the input."""
        from timm.models import group_parameters

        if hasattr(network, "group_matcher"):
            return group_parameters(network, network.group_matcher(), reverse=True)  # type: ignore[operator]
        # A numbered child of a container is a block, and the parameters outside blocks go together.
        names = [name for name, _ in network.named_parameters()]
        blocks = [m[0] if (m := _BLOCK.match(name)) else "" for name in names]
        depths = accumulate((a != b for a, b in pairwise(blocks)), initial=0)
        return dict(zip(names, depths))

    def no_decay(self, network: nn.Module) -> set[str]:
        """Patterns for the names of the parameters that the network exempts from weight decay."""
        exemptions: Any = getattr(network, "no_weight_decay", set)
        return set(exemptions())

    def fine_tuning(self, network: nn.Module) -> FineTuning:
        """LayerNorm marks transformers and their kin, such as ConvNeXt, which take lower rates."""
        has_layer_norm = any(isinstance(layer, LAYER_NORMS) for layer in network.modules())
        return TRANSFORMER if has_layer_norm else CONVOLUTIONAL

    def checkpoint_gradients(self, network: nn.Module) -> bool:
        """Turns gradient checkpointing on, and says whether the network has it."""
        return False

    def resample(self, network: nn.Module, weights: Weights) -> Weights:
        """`weights`, with position embeddings for the network's own image size."""
        return weights

    def regrid(self, network: nn.Module, weights: Weights, trained_at: GivenSize) -> Weights:
        """The position embeddings that `resample` would get wrong, since their size does not show
        the shape of the images that they were trained at."""
        return {}


def weight_layers(network: nn.Module) -> dict[str, nn.Module]:
    """The linear and convolutional layers, in the order in which they were declared."""
    weights: Any = ((name, m, getattr(m, "weight", None)) for name, m in network.named_modules())
    return {
        name: m for name, m, w in weights if nn.parameter.is_lazy(w) or getattr(w, "ndim", 0) > 1
    }


def declared_head(network: nn.Module) -> list[str]:
    """The layers that `get_classifier` names, or else the last; and each auxiliary head's last."""
    layers = weight_layers(network)
    auxiliary = {name[: m.end()]: name for name in layers if (m := AUXILIARY.search(name))}
    main = [name for name in layers if not AUXILIARY.search(name)][-1:]
    for owner in network.modules():
        if hasattr(owner, "get_classifier"):
            heads = owner.get_classifier()  # type: ignore[operator]
            heads = heads if isinstance(heads, tuple) else (heads,)
            last = [layer for h in heads for layer in list(weight_layers(h).values())[-1:]]
            if last:
                main = [name for name, layer in layers.items() if layer in last]
                break
    return [*main, *auxiliary.values()]


def _layers_run(network: nn.Module, layers: dict[str, nn.Module], size: GivenSize) -> list[str]:
    """In the order of their use. Empty if the network does not take an image of that size."""
    order: list[str] = []
    owners = {id(p): name for name, m in layers.items() for p in m.parameters(recurse=False)}

    class NoteWeights(TorchFunctionMode):  # a cosine head, for one, uses a layer without calling it
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if torch.is_tensor(result := func(*args, **(kwargs or {}))):
                order.extend(owners[id(value)] for value in args if id(value) in owners)
            return result

    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(lambda *_, n=name: order.append(n)))
        try:
            images = torch.zeros(2, 3, *shape_of(size)).to(next(network.parameters()))
            with trial(network, training=False), NoteWeights():
                network(images)
        except Exception:  # it is the user's own code
            return []
    return [name for name in order if not AUXILIARY.search(name)]


@contextlib.contextmanager
def trial(model: nn.Module, training: bool) -> Iterator[None]:
    """For a forward pass that leaves the modes, the statistics and the random state unchanged."""
    modes = {module: module.training for module in model.modules()}
    kept = [(buffer, buffer.clone()) for buffer in model.buffers()] if training else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.train(training)
            yield
    finally:
        for buffer, before in kept:
            buffer.copy_(before)
        for module, mode in modes.items():
            module.training = mode


def download_failed(weights: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return UserError(
        f"Could not download the pretrained weights {weights}: {reason}\nFetch them on another "
        "machine and set train.init_checkpoint=FILE, or set model.model.pretrained=false."
    )

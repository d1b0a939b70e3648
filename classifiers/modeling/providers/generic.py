"""The `Provider` base class, whose default methods work for any `nn.Module`."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from classifiers.checkpoint import Preprocessing
from classifiers.checkpoint.contents import Weights
from classifiers.utils.errors import UserError, require
from classifiers.utils.sizes import GivenSize, shape_of

# Matches the names of auxiliary heads, such as Inception's, which only add to the training loss.
AUXILIARY = re.compile(r"(^|\.)(AuxLogits|aux\d|aux_head|aux_classifier)(\.|$)")
_BLOCK = re.compile(r".*?(^|[._])\d+\.")
_USUAL_SIZE = 224
LAYER_NORMS = (nn.LayerNorm, nn.RMSNorm)
# A function from H x W x 3 uint8 pixels to the 3 x H x W floats that a network takes.
Processor = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class FineTuning:
    """The optimizer settings that the `finetune` recipe uses for a family of networks.

    `parameter_groups` explains the factors and `freeze_below`.

    Attributes:
        lr: the learning rate of the head.
        beta1, beta2: the betas of AdamW.
        fit_head: whether to initialise a new head by fitting it on the frozen features.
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
TRANSFORMER = FineTuning(5e-4, 0.1, 1.0, 0.85, 0.2, 0.05, True, 0.7, 0.95, 1.0)
DEPTHWISE = FineTuning(1e-3, 0.5, 0.6, 1.0, 0.0, 0.05, True, 0.7, 0.95, 1.0)
# With random initial weights, every layer gets the same learning rate.
RANDOM_CONVOLUTIONAL = FineTuning(3e-3, 1.0, 1.0, 1.0, 0.0, 0.05, False)
RANDOM_TRANSFORMER = FineTuning(1e-3, 1.0, 1.0, 1.0, 0.0, 0.05, False)


class Provider:
    """Builds and inspects the networks of one library.

    A subclass implements the methods that take a network's name. The methods that take a network
    have defaults that work for any module.

    Attributes:
        needs_architecture: whether a checkpoint must store the result of `architecture`. Without
            it, building the network would look up its name in a folder or on a hub.
        unsafe_options: the options that a checkpoint may not turn on. Options that load weights are
            always refused and need not be listed.
        has_processors: whether the published preprocessing is defined by code, which
            `preprocessing` can only approximate. See `processor`.
    """

    needs_architecture = False
    has_processors = False
    unsafe_options: tuple[str, ...] = ()

    def has_name(self, name: str) -> bool:
        """Returns whether this provider builds the network with this name."""
        return False

    def has_made(self, network: nn.Module) -> bool:
        """Returns whether the network's class belongs to this provider's library."""
        return False

    def build(
        self,
        name: str,
        pretrained: bool | str,
        image_size: GivenSize | None,
        zero_init_residual: bool,
        arguments: dict[str, Any],
    ) -> nn.Module:
        """Builds the network. `arguments` go to its constructor; see `build_network`."""
        raise NotImplementedError

    def architecture(self, name: str) -> dict[str, Any] | None:
        """Returns the settings that `build` would look up if they were not in `arguments`."""
        return None

    def download(self, name: str, pretrained: bool | str) -> tuple[str, Weights] | None:
        """Returns a description of the published weights, and the weights themselves.

        Returns None if there are no such weights, or if `build` loads them itself.
        """
        return None

    def fetch(self, name: str) -> None:
        """Puts the published weights into the local cache, so that building needs no download."""
        self.download(name, True)

    def preprocessing(self, name: str, pretrained: bool | str) -> Preprocessing:
        """Returns the preprocessing that the published weights expect.

        Without pretrained weights, it holds only the image size, if the network has a fixed one.
        """
        return Preprocessing()

    def processor(self, name: str) -> Processor | None:
        """Returns the published preprocessing function, or None if it cannot be run."""
        return None

    def imagenet_subset(self, name: str) -> str | None:
        """Returns timm's name for the weights' set of classes, if they are from ImageNet."""
        return None

    def head(self, network: nn.Module, image_size: GivenSize | None = None) -> list[str]:
        """Returns the names of the layers that produce logits, including auxiliary heads.

        The main head is the layer that runs last in a forward pass.
        """
        layers = weight_layers(network)
        shape = shape_of(image_size or _USUAL_SIZE)
        order = _layers_run(network, layers, (3, *shape))
        last = (order or _layers_run(network, layers, (1, *shape)))[-1:]
        declared = declared_head(network)
        return declared if set(last) <= set(declared) else last

    def features(self, network: nn.Module, images: torch.Tensor, head: list[str]) -> torch.Tensor:
        """Returns the input of the head, averaged over any spatial positions: N x features."""
        head_inputs: list[torch.Tensor] = []
        name = next(name for name in head if not AUXILIARY.search(name))
        layer = network.get_submodule(name)
        with layer.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            network(images)
        require(
            head_inputs, f"The network never calls its head, {name}. Name the layer in model.head."
        )
        features = (
            head_inputs[-1].movedim(-1, 1) if isinstance(layer, nn.Linear) else head_inputs[-1]
        )
        return features.flatten(2).mean(2) if features.dim() > 2 else features

    def layer_groups(self, network: nn.Module) -> dict[str, int]:
        """Maps each parameter's name to its depth in the network, starting from 0 at the input."""
        from timm.models import group_parameters

        if hasattr(network, "group_matcher"):
            return group_parameters(network, network.group_matcher(), reverse=True)  # type: ignore[operator]
        # Each numbered child of a container is a block. Consecutive parameters outside any block
        # form one group.
        names = [name for name, _ in network.named_parameters()]
        blocks = [m[0] if (m := _BLOCK.match(name)) else "" for name in names]
        depths = accumulate((a != b for a, b in pairwise(blocks)), initial=0)
        return dict(zip(names, depths))

    def no_decay(self, network: nn.Module) -> set[str]:
        """Returns name patterns for the parameters that should get no weight decay."""
        exemptions: Any = getattr(network, "no_weight_decay", set)
        return set(exemptions())

    def fine_tuning(self, network: nn.Module) -> FineTuning:
        """Returns the suggested settings for fine-tuning this network.

        Networks with LayerNorm, such as transformers and ConvNeXt, get lower learning rates.
        Those with depthwise convolutions, such as MobileNet, are easily damaged by a random head.
        """
        has_layer_norm = any(isinstance(layer, LAYER_NORMS) for layer in network.modules())
        convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        is_depthwise = any(1 < layer.groups == layer.in_channels for layer in convolutions)
        return TRANSFORMER if has_layer_norm else DEPTHWISE if is_depthwise else CONVOLUTIONAL

    def checkpoint_gradients(self, network: nn.Module) -> bool:
        """Turns on gradient checkpointing. Returns False if the network does not support it."""
        return False

    def resample(self, network: nn.Module, weights: Weights) -> Weights:
        """Returns `weights` with position embeddings resized for the network's image size."""
        return weights

    def regrid(self, network: nn.Module, weights: Weights, trained_at: GivenSize) -> Weights:
        """Returns resized versions of the position embeddings that `resample` would get wrong.

        The length of an embedding does not reveal the aspect ratio of the images that it was
        trained on, so this method takes their size as `trained_at`.
        """
        return {}


def weight_layers(network: nn.Module) -> dict[str, nn.Module]:
    """Returns the linear and convolutional layers by name, in the order of their declaration."""
    weights: Any = ((name, m, getattr(m, "weight", None)) for name, m in network.named_modules())
    return {
        name: m for name, m, w in weights if nn.parameter.is_lazy(w) or getattr(w, "ndim", 0) > 1
    }


def declared_head(network: nn.Module) -> list[str]:
    """Returns the names of the head's layers, without running the network.

    These are the layers that `get_classifier` returns, or else the last declared layer, followed by
    the last layer of each auxiliary head.
    """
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


def _layers_run(
    network: nn.Module, layers: dict[str, nn.Module], shape: tuple[int, ...]
) -> list[str]:
    """Returns the layers' names in the order they run, or nothing if a forward pass fails."""
    order: list[str] = []
    owners = {id(p): name for name, m in layers.items() for p in m.parameters(recurse=False)}

    # Hooks miss a layer whose weights are used without calling it, as in a cosine head.
    class RecordWeightUse(TorchFunctionMode):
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
            images = torch.zeros(2, *shape).to(next(network.parameters()))
            with trial(network, training=False), RecordWeightUse():
                network(images)
        except Exception:  # a custom network can fail in any way
            return []
    return [name for name in order if not AUXILIARY.search(name)]


@contextlib.contextmanager
def trial(model: nn.Module, training: bool) -> Iterator[None]:
    """A context for a forward pass that preserves module modes, buffers and the random state."""
    modes = {module: module.training for module in model.modules()}
    saved_buffers = [(buffer, buffer.clone()) for buffer in model.buffers()] if training else []
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.train(training)
            yield
    finally:
        for buffer, before in saved_buffers:
            buffer.copy_(before)
        for module, mode in modes.items():
            module.training = mode


def check_no_tag(name: str, pretrained: bool | str) -> None:
    """Refuses a tag in `pretrained` for a network whose name already selects its weights.

    A torchvision tag is treated as `True`, because a recipe may have set it for another network.
    """
    require(
        not isinstance(pretrained, str) or pretrained.upper().startswith(("IMAGENET1K", "DEFAULT")),
        f"model.model.pretrained={pretrained} cannot choose the weights of {name}, since the name "
        "does. Put the tag in model.model.name and set model.model.pretrained=true, or give a "
        "file as train.init_checkpoint=FILE.",
    )


def download_failed(weights: str, reason: str) -> UserError:
    return UserError(
        f"Could not download the pretrained weights {weights}: {reason}\nFetch them on another "
        "machine and set train.init_checkpoint=FILE, or set model.model.pretrained=false."
    )

"""Rewrites chosen layers of an ONNX graph to int8, as QuantizeLinear and DequantizeLinear nodes.

ONNX Runtime's own quantiser measures all ranges again on each call. Finding the sensitive layers
takes a hundred variants of one graph, so they are built here from one set of statistics.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from classifiers.deploy.export import FEATURES, import_onnx

Range = tuple[float, float]
# Weights use 7 bits, since x86 without VNNI adds pairs of products in 16 bits.
_LARGEST_WEIGHT = 63
_JOINING = ("Add", "Concat", "MaxPool")  # these run in int8 if their inputs are in int8


class Statistics(NamedTuple):
    """What the training images do to each tensor: its range, and the mean of each channel."""

    ranges: dict[str, Range]
    means: dict[str, np.ndarray]


class Layer(NamedTuple):
    """A convolution or a linear layer.

    Attributes:
        tensors: those that are in int8 with it: its input and, for a convolution, its output after
            any ReLU. A linear layer's output stays in float, since a transformer's attention and
            residual stream have outliers that do not fit in 8 bits.
        size: the number of its weights.
    """

    name: str
    tensors: tuple[str, ...]
    size: int


def layers_of(graph: Any) -> list[Layer]:
    """Returns the layers that have constant weights."""
    weights, results = {tensor.name: tensor for tensor in graph.initializer}, _results(graph)
    layers = []
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in weights:
            shape = weights[node.input[1]].dims
            if node.op_type == "Conv" or len(shape) == 2:
                output = [results[node.output[0]]] if node.op_type == "Conv" else []
                layers.append(Layer(node.name, (node.input[0], *output), int(np.prod(shape))))
    return layers


def joined_tensors(graph: Any) -> Iterator[str]:
    """Yields the tensors between convolutions that are in int8 if all convolutions are."""
    results, in_int8 = _results(graph), set[str]()
    for node in graph.node:
        is_joining = node.op_type in _JOINING and in_int8.issuperset(node.input)
        if node.op_type == "Conv" or is_joining:
            in_int8.add(results[node.output[0]])
        if is_joining:
            yield results[node.output[0]]


def _results(graph: Any) -> dict[str, str]:
    """Maps each node's output to that of a ReLU that alone takes it, or else to itself."""
    uses = Counter(name for node in graph.node for name in node.input)
    results = {node.output[0]: node.output[0] for node in graph.node}
    for node in graph.node:
        if node.op_type in ("Relu", "Clip") and uses[node.input[0]] == 1:
            results[node.input[0]] = node.output[0]
    return results


def quantized(
    model: Any, layers: Collection[Layer], statistics: Statistics, halves_rest: bool = True
) -> Any:
    """Returns a copy of `model` with these layers in int8.

    Args:
        halves_rest: store the other layers' weights in float16. They still run in float32.
    """
    (copy := type(model)()).CopyFrom(model)
    _Rewriter(copy.graph, statistics).rewrite({layer.name for layer in layers}, halves_rest)
    return copy


class _Rewriter:
    def __init__(self, graph: Any, statistics: Statistics) -> None:
        self.onnx, self.graph, self.statistics = import_onnx(), graph, statistics
        self.constants: Mapping[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        self.nodes: list[Any] = []
        self.rounded: dict[str, str] = {}  # the name of each tensor's value after 8 bits
        self.ranges = dict(statistics.ranges)

    def rewrite(self, chosen: set[str], halves_rest: bool) -> None:
        results, in_int8 = _results(self.graph), set[str]()
        all_layers = {layer.name for layer in layers_of(self.graph)}
        exact = {FEATURES, *(output.name for output in self.graph.output)}
        for node in self.graph.node:
            is_joining = node.op_type in _JOINING and in_int8.issuperset(node.input)
            if is_joining or (node.name in chosen and node.op_type == "Conv"):
                in_int8.update({results[node.output[0]]} - exact)
            if is_joining and node.op_type == "MaxPool":
                self.ranges[results[node.output[0]]] = self.ranges[node.input[0]]
            if node.name in chosen:
                self._quantize_layer(node)
            elif node.name in all_layers and halves_rest:
                self._halve_weights(node)
            for n, name in enumerate(node.input):
                node.input[n] = self._round(name) if name in in_int8 else name
            self.nodes.append(node)
        nodes = [type(node).FromString(node.SerializeToString()) for node in self.nodes]
        del self.graph.node[:]
        self.graph.node.extend(nodes)
        used = set(_names_used(self.graph))
        for items in (self.graph.initializer, self.graph.value_info):
            for n in reversed(range(len(items))):
                if items[n].name not in used:
                    del items[n]

    def _constant(self, value: Any, dtype: type) -> str:
        name = f"int8_constant_{len(self.graph.initializer)}"
        tensor = self.onnx.numpy_helper.from_array(np.asarray(value).astype(dtype), name)
        self.graph.initializer.append(tensor)
        return name

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"int8_{kind}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _scale(self, tensor: str) -> tuple[float, int]:
        """Returns a tensor's step and zero point."""
        low, high = min(self.ranges[tensor][0], 0), max(self.ranges[tensor][1], 0)
        scale = float(np.float32(max(high - low, 1e-8) / 255))
        return scale, round(-low / scale)

    def _round(self, tensor: str) -> str:
        if tensor not in self.rounded:
            scale, zero = self._scale(tensor)
            steps = self._constant(scale, np.float32), self._constant(zero, np.uint8)
            whole = self._node("QuantizeLinear", tensor, *steps)
            self.rounded[tensor] = self._node("DequantizeLinear", whole, *steps)
        return self.rounded[tensor]

    def _dequantized(self, whole: np.ndarray, scales: np.ndarray, axis: int, dtype: type) -> str:
        steps = self._constant(scales, np.float32), self._constant(np.zeros(len(scales)), dtype)
        return self._node("DequantizeLinear", self._constant(whole, dtype), *steps, axis=axis)

    def _array(self, name: str) -> np.ndarray:
        return self.onnx.numpy_helper.to_array(self.constants[name])

    def _quantize_layer(self, node: Any) -> None:
        """Gives each output channel its own scale."""
        settings, source = {each.name: each.i for each in node.attribute}, node.input[0]
        axis = 0 if node.op_type == "Conv" or settings.get("transB") else 1
        weight, input_scale = (
            np.moveaxis(self._array(node.input[1]), axis, 0),
            self._scale(source)[0],
        )
        rows, shape = weight.reshape(len(weight), -1), (-1, *[1] * (weight.ndim - 1))
        scales = np.maximum(np.abs(rows).max(1) / _LARGEST_WEIGHT, 1e-12)
        has_bias = len(node.input) > 2 and node.input[2] in self.constants
        bias = self._array(node.input[2]) if has_bias else None
        if bias is not None and bias.shape == scales.shape:
            scales = np.maximum(scales, np.abs(bias) / input_scale / 2**30)  # it must fit in int32
        whole = np.rint(weight / scales.reshape(shape))
        if bias is not None and bias.shape == scales.shape:
            # Rounding the weights shifts each channel's mean output, and the bias takes that back.
            errors = whole * scales.reshape(shape) - weight
            groups, width = settings.get("group", 1), weight.shape[1]
            errors = errors.reshape(groups, len(weight) // groups, width, -1).sum(3)
            means = self.statistics.means[source].reshape(groups, 1, width)
            steps = scales * input_scale
            corrected = np.rint((bias - (errors * means).sum(2).ravel()) / steps)
            node.input[2] = self._dequantized(corrected, steps, 0, np.int32)
        node.input[1] = self._dequantized(np.moveaxis(whole, 0, axis), scales, axis, np.int8)
        node.input[0] = self._round(source)

    def _halve_weights(self, node: Any) -> None:
        weight = self._array(node.input[1])
        if 1e-3 < np.abs(weight).max() < np.finfo(np.float16).max:
            stored = self._constant(weight, np.float16)
            node.input[1] = self._node("Cast", stored, to=self.onnx.TensorProto.FLOAT)


def _names_used(graph: Any) -> Iterator[str]:
    """Yields the tensors that any node takes, including the nodes of branches and loops."""
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_used(attribute.g)
    yield from (output.name for output in graph.output)

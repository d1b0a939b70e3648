"""Every operation on the stand-in: CUDA's rules for its arguments, and then the CPU's kernel."""

import math

import torch

from tests.standin import NAME, streams
from tests.standin.memory import as_device, as_host, is_ours, is_pinned, on_metadata, pin

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put_, aten._index_put_impl_)
_FUSED = (aten._fused_sgd_, aten._fused_adam_, aten._fused_adamw_)
_FILTER_WIDTHS = {aten._upsample_bilinear2d_aa: 2, aten._upsample_bicubic2d_aa: 4}
_TELLS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def each(function, value):
    """Applies `function` to the tensors in an operation's arguments or results."""
    if isinstance(value, list | tuple):
        return type(value)(each(function, item) for item in value)
    if isinstance(value, dict):
        return {key: each(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def _tensors(value):
    found = []
    each(found.append, value)
    return found


def _written(op, args, kwargs):
    given = dict(zip((argument.name for argument in op._schema.arguments), args)) | kwargs
    return _tensors([given.get(item.name) for item in op._schema.arguments if item.is_write])


def _waits(op, args, kwargs):
    if op.overloadpacket in _INDEXING:  # a mask is counted first, unless it only fills
        fills = op.overloadpacket is not aten.index and args[2].is_cpu and len(args[1]) == 1
        return not fills and any(index.dtype == torch.bool for index in _tensors(args[1]))
    return not _TELLS_THE_HOST.isdisjoint(op.tags) and kwargs.get("output_size") is None


def _layout(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]
    return tensor.device, tensor.dtype, tensor.shape, strides


def _check_fused(op, args):
    """CUDA's fused optimizers refuse what the CPU's would silently get wrong."""
    lists = [item for item in args if isinstance(item, list) and item]
    if op.overloadpacket is not aten._fused_sgd_:
        steps = lists.pop()
        if not all(map(is_ours, steps)):
            raise RuntimeError(f"{op} needs its step counts on the device.")
    if any(len({str(_layout(tensor)) for tensor in group}) > 1 for group in zip(*lists)):
        raise RuntimeError(f"{op} needs the same dtype, device and layout in weights and state.")


def _check_shared_memory(op, images, size):
    """A GPU's antialiasing needs room for each thread's filter: NVIDIA's limit, and then AMD's."""
    rows, columns = (
        1 + 2 * math.ceil(_FILTER_WIDTHS[op.overloadpacket] / 2 * max(side / goal, 1))
        for side, goal in zip(images.shape[2:], size)
    )
    for warp, available in ((32, 48 * 1024), (64, 64 * 1024)):
        needed = (columns * warp + rows * (warp + 1)) * images.element_size()
        if needed > available:
            raise RuntimeError(f"Too much shared memory required: {needed} vs {available}")


def run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is aten.set_:
        return on_metadata(op, *args, **kwargs)
    if op.overloadpacket in _INDEXING and is_ours(args[0]):  # indices may be on the host
        args = (args[0], each(lambda index: index.to(NAME), args[1]), *args[2:])
    tensors, written = _tensors((args, kwargs)), _written(op, args, kwargs)
    if any(t.is_cpu and t.dim() for t in tensors) or any(t.is_cpu for t in written):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} got {NAME}:0 and cpu."
        )
    if op.overloadpacket in _FUSED:
        _check_fused(op, args)
    if op.overloadpacket in _FILTER_WIDTHS:
        _check_shared_memory(op, *args[:2])
    streams.before_use(tensors)
    if _waits(op, args, kwargs):
        streams.current_stream().synchronize()

    hosts = {id(tensor): as_host(tensor) for tensor in tensors}
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    args, kwargs = each(lambda tensor: hosts[id(tensor)], (args, kwargs))
    # Python gets a number for the tensor that C++ had wrapped it in, which fits another overload.
    unwrapped = any(
        isinstance(item.type, torch.TensorType) and not torch.is_tensor(value)
        for item, value in zip(op._schema.arguments, args)
    )
    result = (op.overloadpacket if unwrapped else op)(*args, **kwargs)
    for tensor in written:
        if (host := hosts[id(tensor)]).shape != tensor.shape:  # it was resized
            as_device(host, tensor)
    given = {id(hosts[id(tensor)]): tensor for tensor in written}
    return each(lambda host: given[id(host)] if id(host) in given else as_device(host), result)


def copy_(target, source, non_blocking=False):
    source = torch.as_tensor(source)
    streams.before_use([tensor for tensor in (target, source) if is_ours(tensor)])
    if target.is_cpu or source.is_cpu:
        if non_blocking and is_pinned(target if target.is_cpu else source):
            streams.start_copy(target, source)
            return target
        # CUDA waits after a blocking copy in either direction. Pageable memory is read at once.
        if target.is_cpu or not non_blocking:
            streams.current_stream().synchronize()
    as_host(target).copy_(as_host(source))
    return target


def to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    device = device or source.device
    target = torch.empty_like(
        as_host(source),
        dtype=dtype,
        device="cpu" if device.type == NAME else device,
        memory_format=memory_format or torch.preserve_format,
    )
    if target.is_meta:
        return target
    if device.type == NAME:
        target = as_device(target)
    elif non_blocking:
        pin(target)
    return copy_(target, source, non_blocking)

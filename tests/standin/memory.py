"""Device tensors are ordinary tensors whose storage lies over a storage of the host's."""

import torch

from tests.standin import NAME

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def on_metadata(op, *args, **kwargs):
    """The CPU's kernels for views touch no data, so they serve for any device."""
    return op.redispatch(_CPU_KERNEL, *args, **kwargs)


def _lay_over(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    on_metadata(torch.ops.aten.set_.source_Storage_storage_offset, tensor, storage, *layout)
    return tensor


def as_device(host, tensor=None):
    """A device tensor in the memory of `host`: a new one, or `tensor`."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.host = memory
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _lay_over(tensor, storage, host)


def as_host(tensor):
    """A host tensor in the memory of `tensor`, as it is now."""
    if not is_ours(tensor):
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _lay_over(host, tensor.untyped_storage().host, tensor)


def pin(tensor):
    tensor.untyped_storage().page_locked = True
    return tensor


def is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "page_locked")

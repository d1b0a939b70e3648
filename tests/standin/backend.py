"""Registers the stand-in with PyTorch, as its `PrivateUse1` backend."""

import contextlib
import functools
import types

import psutil
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.standin import NAME, kernels, memory, streams

# These have no kernel of the CPU's own, and their generic ones expect more of a backend.
_GENERIC = "convolution convolution_backward"
# The part of CUDA's autocast that classifiers meet.
_IN_LOW_PRECISION = """conv1d conv2d conv3d conv_transpose2d.input convolution linear matmul mm bmm
    addmm baddbmm einsum prelu scaled_dot_product_attention"""
_IN_FLOAT32 = """softmax.int log_softmax.int layer_norm group_norm nll_loss mse_loss kl_div exp log
    binary_cross_entropy_with_logits pow.Tensor_Scalar rsqrt softplus sum sum.dim_IntList"""
_libraries = []  # a library's kernels last as long as it does


def _nothing(*args, **kwargs):
    pass


def _module():
    """`torch.standin`, after `torch.cuda`."""
    module, size = types.ModuleType(f"torch.{NAME}"), psutil.virtual_memory().total
    for name in ("Stream", "Event", "stream", "current_stream", "default_stream", "synchronize"):
        setattr(module, name, getattr(streams, name))
    for name in ("set_device", "empty_cache", "reset_peak_memory_stats", "set_rng_state"):
        setattr(module, name, _nothing)
    module.manual_seed = module.manual_seed_all = _nothing  # it draws from the CPU's generator
    answers = {
        "is_available": True,
        "is_initialized": True,
        "_is_in_bad_fork": False,
        "device_count": 1,
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "get_rng_state": torch.empty(0, dtype=torch.uint8),
        "get_device_name": "a stand-in",
        "get_device_properties": types.SimpleNamespace(name="a stand-in", total_memory=size),
        "mem_get_info": (size, size),
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "is_bf16_supported": True,
        "get_amp_supported_dtype": [torch.bfloat16, torch.float16],
    }
    for name, answer in answers.items():
        setattr(module, name, lambda *args, answer=answer, **kwargs: answer)
    return module


def _library(namespace, key):
    _libraries.append(torch.library.Library(namespace, "IMPL", key))
    return _libraries[-1]


def _op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _register_kernels():
    library = _library("aten", "PrivateUse1")
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name.removeprefix("aten::") for name in names if name.startswith("aten::")]
    for name in names + _GENERIC.split():
        library.impl(
            name, lambda *args, _name=name, **kwargs: kernels.run(_op(_name), *args, **kwargs)
        )
    library.impl("copy_", kernels.copy_)
    library.impl("_to_copy", kernels.to_copy)
    torch.Tensor.record_stream = _nothing  # device memory is never reused early here

    # There is no allocator to make a storage with, which `copy.deepcopy` asks for.
    def clone(storage, usual=torch.UntypedStorage.clone):
        if storage.device.type != NAME:
            return usual(storage)
        return (
            torch.empty(0, dtype=torch.uint8, device=NAME).set_(storage).clone().untyped_storage()
        )

    torch.UntypedStorage.clone = clone


def _register_pinning():
    library = _library("aten", "CPU")
    library.impl("is_pinned", memory.is_pinned)
    library.impl("_pin_memory", lambda tensor, device=None: memory.pin(tensor.clone()))

    def empty(*args, pin_memory=False, usual=torch.empty, **kwargs):
        tensor = usual(*args, **kwargs)
        return memory.pin(tensor) if pin_memory else tensor

    torch.empty = empty


def _autocast(op, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)

    def cast(tensor):
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible and memory.is_ours(tensor) else tensor

    with torch.autocast(NAME, enabled=False):
        return op(*kernels.each(cast, args), **kwargs)


def _register_autocast():
    _library("_", "AutocastPrivateUse1").fallback(torch.library.fallthrough_kernel)
    library = _library("aten", "AutocastPrivateUse1")
    for names, dtype in ((_IN_LOW_PRECISION, None), (_IN_FLOAT32, torch.float32)):
        for name in names.split():
            library.impl(name, functools.partial(_autocast, _op(name), dtype))


def register():
    _setup_privateuseone_for_python_backend(NAME, _module())
    _register_kernels()
    _register_pinning()
    _register_autocast()
    torch.autograd.set_multithreading_enabled(False)  # so that a wait in `backward` has a caller

"""Reuses host memory for batches, because touching fresh memory costs more than filling it."""

import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch


class BufferPool:
    """Hands out tensors, and reuses a tensor's memory once nothing refers to it or a view of it.

    Args:
        pinned: whether to use page-locked memory, for fast copies to a GPU.
        spare: the number of unused buffers to keep.
    """

    def __init__(self, pinned: bool = False, spare: int = 4) -> None:
        self._pinned = pinned
        self._free: deque[np.ndarray] = deque(maxlen=spare)

    def take(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Returns an uninitialised tensor."""
        if self._pinned:  # torch's allocator reuses these, and waits for copies in flight
            return torch.empty(shape, dtype=dtype, pin_memory=True)
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if memory.size < size + 64:
            memory = np.empty(size + 64, np.uint8)
        # Align to 64 bytes, because the alignment can change the order in which kernels add.
        start = -memory.ctypes.data % 64
        view = memory[start : start + size]
        weakref.finalize(view, self._free.append, memory)  # the tensor's storage holds `view`
        return torch.from_numpy(view).view(dtype).view(shape)

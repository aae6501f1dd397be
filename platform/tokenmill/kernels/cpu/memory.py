"""Memory in huge pages. A step reads every weight once, so with small ones it waits on the TLB."""

import math

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64
_SLAB_BYTES = 64 << 20


def huge_empty(*shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Through numpy, which asks Linux for huge pages. torch does not."""
    size = math.prod(shape) * dtype.itemsize
    raw = torch.from_numpy(np.empty(size + _CACHE_LINE, np.uint8))
    start = -raw.data_ptr() % _CACHE_LINE
    return torch.from_numpy(raw.numpy()[start:])[:size].view(dtype).view(shape)


class Slabs:
    """Holds tensors one after another, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self.bytes_held = 0
        self._left = huge_empty(0)

    def copy(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes + -tensor.nbytes % _CACHE_LINE
        if size > len(self._left):
            self._left = huge_empty(max(size, _SLAB_BYTES))
        room, self._left = self._left[: tensor.nbytes], self._left[size:]
        self.bytes_held += size
        return room.view(tensor.dtype).view(tensor.shape).copy_(tensor)

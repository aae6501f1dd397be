"""The kernel interface on a GPU. What is not here is one launch in torch already, or nearly."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tokenmill.kernels.cuda import attention, rowwise, sampling
from tokenmill.kernels.cuda.graphs import Graphs
from tokenmill.kernels.cuda.linear import Matrices, linear, pack
from tokenmill.kernels.interface import Routing
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.kernels.rounding import Quantization, table_quantization


class CudaKernels(ReferenceKernels):
    """The model stays on the host, and each layer is packed onto the device at its first use. So a
    model fits if its rounded weights do."""

    rotate: Any = staticmethod(rowwise.rotate)
    swiglu: Any = staticmethod(rowwise.swiglu)
    paged_attention: Any = staticmethod(attention.paged_attention)
    sample: Any = staticmethod(sampling.sample)

    def __init__(self, device: torch.device, quantize: Quantization | None = None) -> None:
        self._device, self._quantize = device, quantize
        self._packed = WeakIdKeyDictionary()

    def embed(self, ids: Tensor, table: nn.Embedding) -> Tensor:
        weights, _, scales = self._table(table.weight)
        rows = weights[0, ids, : table.embedding_dim]
        return rows if scales is None else (rows * scales[0, ids, None]).to(table.weight.dtype)

    def normalize(self, x: Tensor, norm: nn.RMSNorm | nn.LayerNorm) -> Tensor:
        return norm.to(x)(x)

    def project(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        out = linear(x, self._pack([layer.weight for layer in layers], self._quantize))
        if layers[0].bias is not None:
            out += self._pack([layer.bias for layer in layers], None).weights.flatten()
        return out.split([layer.out_features for layer in layers], 1)

    def add_low_rank(
        self, y: Tensor, x: Tensor, downs: Tensor, ups: Tensor, slots: Tensor
    ) -> Tensor:
        if downs not in self._packed:
            self._packed[downs] = downs.to(x, copy=True), ups.to(x, copy=True)
        on_device, own_ups = self._packed[downs]
        return super().add_low_rank(y, x, on_device, own_ups, slots)

    def unembed(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return linear(hidden, self._table(weight))

    def route(self, x: Tensor, router: nn.Linear, top_k: int, normalize: bool) -> Routing:
        return super().route(x, router.to(x), top_k, normalize)

    def grouped_linear(self, x: Tensor, ends: Tensor, *stacks: Tensor) -> Sequence[Tensor]:
        return linear(x, self._pack(stacks, self._quantize), ends).chunk(len(stacks), 1)

    def activations(self, weight: Tensor) -> Tensor:
        return weight.new_empty(0, device=self._device)

    def capture(self, function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        return Graphs(function, inputs)

    def _table(self, weight: Tensor) -> Matrices:
        return self._pack([weight], table_quantization(self._quantize))

    def _pack(self, weights: Sequence[Tensor], quantize: Quantization | None) -> Matrices:
        if weights[0] not in self._packed:
            matrices = [w[:, None] if w.ndim == 1 else w for w in weights]
            self._packed[weights[0]] = pack(matrices, quantize, self._device)
        return self._packed[weights[0]]

"""Differentiable kernels whose fp32 products go through oneDNN.

torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD processors. There, oneDNN,
which torch also ships, is more than twice as fast.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenmill.kernels.reference import ReferenceKernels

# SSE4a is AMD's alone. Decided by the processor, not by timing, so a resumed run rounds as before.
_CAPABILITIES: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
FASTER_HERE = bool(_CAPABILITIES.get("sse4a") and _CAPABILITIES.get("avx512_f"))

_WIDEST_FUSED = 512  # fusing copies the weights, and holds the copy until the backward pass
_ROW_MULTIPLE = 32  # oneDNN generates code for each shape that it has not seen lately


def _product(a: Tensor, b: Tensor) -> Tensor:
    if not (a.numel() and b.numel()):
        return a @ b
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


# As an operator of its own, torch.compile leaves it alone and fuses what surrounds it.
_opaque_product = torch.library.custom_op("tokenmill::product", _product, mutates_args=())
_opaque_product.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))


def _suits(x: Tensor) -> bool:
    return FASTER_HERE and x.is_cpu and x.dtype == torch.float32


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices or stacks of them, on any device. It records no gradient."""
    if not _suits(a):
        return a @ b
    if a.ndim == 3:
        return torch.stack([matmul(*pair) for pair in zip(a, b, strict=True)])
    product = _opaque_product if torch.compiler.is_compiling() else _product
    # oneDNN takes either layout on the right, but only rows on the left: copy whichever is less.
    # A product that comes out transposed is copied later.
    if not a.is_contiguous() and a.numel() > b.numel() + a.shape[0] * b.shape[1]:
        return product(b.T.contiguous(), a.T).T
    return product(a.contiguous(), b)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return matmul(x.contiguous(), weight.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), gradient = ctx.saved_tensors, gradients[0].contiguous()
        for_x, for_weight = ctx.needs_input_grad
        return (
            matmul(gradient, weight) if for_x else None,
            matmul(gradient.T, x) if for_weight else None,
        )


class OneDnnKernels(ReferenceKernels):
    """The reference kernels, wherever oneDNN would not be faster."""

    def project(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        if not _suits(x):
            return super().project(x, *layers)
        if len(layers) == 1 or layers[0].bias is not None or x.shape[1] > _WIDEST_FUSED:
            products = ((_Linear.apply(x, layer.weight), layer.bias) for layer in layers)
            return [y if bias is None else y + bias for y, bias in products]
        fused = _Linear.apply(x, torch.cat([layer.weight for layer in layers]))
        return fused.split([layer.out_features for layer in layers], dim=1)

    def run_experts(
        self, rows: Tensor, choices: Tensor, gate: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        if not _suits(rows):
            return super().run_experts(rows, choices, gate, up, down)
        # An expert at a time, while its activations are in cache.
        groups = rows.split(choices.bincount(minlength=len(gate)).tolist())
        outputs = []
        for x, own_gate, own_up, own_down in zip(groups, gate, up, down, strict=True):
            padded = F.pad(x, (0, 0, 0, -len(x) % _ROW_MULTIPLE))
            inner = self.swiglu(_Linear.apply(padded, own_gate), _Linear.apply(padded, own_up))
            outputs.append(_Linear.apply(inner, own_down)[: len(x)])
        return torch.cat(outputs)

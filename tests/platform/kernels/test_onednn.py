"""Results and gradients against the reference, whichever of the two this processor would use."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tokenmill.kernels.onednn import OneDnnKernels
from tokenmill.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@given(st.integers(1, 90), st.sampled_from([8, 24, 64]), st.integers(2, 9))
def test_projections_and_experts(monkeypatch, rows, inner, experts):
    monkeypatch.setattr("tokenmill.kernels.onednn.FASTER_HERE", True)
    x = torch.randn(rows, 16, requires_grad=True)
    router, first, second = (nn.Linear(16, outputs, bias=False) for outputs in (experts, 16, 40))
    shapes = [(inner, 16), (inner, 16), (16, inner)]
    stacks = [nn.Parameter(torch.randn(experts, *shape) / 4) for shape in shapes]
    leaves = [x, router.weight, first.weight, second.weight, *stacks]

    def run(kernels):
        a, b = kernels.project(x, first, second)
        mixed = kernels.mix_experts(a, kernels.route(x, router, 2, True), *stacks)
        return mixed, b, torch.autograd.grad(mixed.sin().sum() + b.sin().sum(), leaves)

    torch.testing.assert_close(run(OneDnnKernels()), run(ReferenceKernels()), atol=1e-4, rtol=1e-4)

"""Each CPU kernel against the plain-torch reference, on shapes that fill no vector evenly."""

import os
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.kernel_checks import check_attention, check_experts, check_rounded_layers, check_sampling
from tokenmill.kernels.cpu.backend import CpuKernels
from tokenmill.kernels.reference import ReferenceKernels

CPU, INT8, REFERENCE = CpuKernels(3), CpuKernels(2, "int8"), ReferenceKernels()
INT4 = CpuKernels(2, "int4")
rows, widths = st.integers(1, 20), st.integers(1, 150)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def agree(operation, *arguments, tolerance=2e-5):
    ours, expected = (getattr(kernels, operation)(*arguments) for kernels in (CPU, REFERENCE))
    assert_close(ours, expected, atol=tolerance, rtol=tolerance)


@given(rows, widths)
def test_rowwise_operations(rows, width):
    a, b = 8 * torch.randn(2, rows, width)
    agree("add", a, b)
    agree("swiglu", a, b)
    agree("gelu", a)
    agree("embed", torch.randint(9, (rows,)), nn.Embedding(9, width))
    for norm in (nn.RMSNorm(width + 3, 1e-5), nn.LayerNorm(width + 3)):
        for parameter in norm.parameters():
            parameter.normal_()
        agree("normalize", torch.randn(rows, 2, width + 3) + 1, norm)


def test_activations_saturate_cleanly():
    x = torch.tensor([[-1e4, -100.0, -85.0, 0.0, 85.0, 100.0, 1e4]])
    agree("swiglu", x, torch.ones_like(x))
    agree("gelu", x)


@given(rows, st.integers(1, 70))
def test_rotation(rows, pairs):
    positions, frequencies = torch.randint(100_000, (rows,)), torch.rand(pairs)
    agree("rotation", positions, frequencies, 1.25)
    agree("rotate", torch.randn(rows, 3, 2 * pairs), REFERENCE.rotation(positions, frequencies, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@given(st.integers(1, 140), widths, st.lists(widths, min_size=1, max_size=3), st.booleans())
def test_fused_projections_use_stored_weights_exactly(dtype, rows, inputs, outputs, bias):
    x, layers = (
        torch.randn(rows, inputs),
        [nn.Linear(inputs, n, bias, dtype=dtype) for n in outputs],
    )
    ours = CPU.project(x, *layers)
    assert_close(ours, [layer.float()(x) for layer in layers], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("kernels", "quantize"), [(INT8, "int8"), (INT4, "int4")])
@given(rows, widths, widths)
def test_rounded_layers(kernels, quantize, rows, inputs, outputs):
    check_rounded_layers(kernels, quantize, rows, inputs, outputs)


@pytest.mark.parametrize("kernels", [INT8, INT4])
def test_rounded_sums_cannot_overflow_in_a_wide_layer(kernels):
    layer = nn.Linear(30_000, 2, bias=False)
    layer.weight.copy_(torch.tensor([[1.0], [-1.0]]))
    (ours,) = kernels.project(torch.ones(1, 30_000), layer)
    assert_close(ours, torch.tensor([[30_000.0, -30_000.0]]), atol=0, rtol=1e-2)


@given(rows, widths, widths)
def test_each_row_gets_only_its_own_adapter(rows, inputs, outputs):
    y, x, slots = torch.randn(rows, outputs), torch.randn(rows, inputs), torch.randint(3, (rows,))
    factors = torch.randn(2, 3, inputs) / inputs**0.5, torch.randn(2, 3, outputs)
    expected = REFERENCE.add_low_rank(y, x, *factors, slots)  # first, as ours overwrites `y`
    assert_close(CPU.add_low_rank(y, x, *factors, slots), expected, atol=1e-4, rtol=1e-4)


def test_a_tied_head_and_embedding_are_held_once():
    kernels, table = CpuKernels(1, "int4"), nn.Embedding(640, 64)
    kernels.unembed(kernels.embed(torch.tensor([3]), table), table.weight)
    assert kernels.weights.bytes_held == 640 * (64 + 4)


@pytest.mark.parametrize("kernels", [CPU, INT8, INT4])
def test_a_row_does_not_depend_on_its_batch(kernels):
    x, layer = torch.randn(19, 200), nn.Linear(200, 70)
    alone = torch.cat([kernels.project(row[None], layer)[0] for row in x])
    assert torch.equal(kernels.project(x, layer)[0], alone)


@given(rows, st.integers(2, 40), st.integers(1, 2), st.booleans())
def test_experts(rows, experts, top_k, normalize):
    x, router = torch.randn(rows, 24), nn.Linear(24, experts, bias=False)
    agree("route", x, router, top_k, normalize)
    for kernels, quantize in [(CPU, None), (INT8, "int8"), (INT4, "int4")]:
        check_experts(kernels, quantize, x, REFERENCE.route(x, router, top_k, normalize))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(1, 70), st.integers(1, 30)), min_size=1, max_size=4),
    st.integers(1, 3),
    st.integers(1, 9),
    st.sampled_from([8, 40, 64]),
)
def test_paged_attention_over_two_steps(dtype, chunks, kv_heads, group, head_dim):
    check_attention(CPU, dtype, chunks, kv_heads, group, head_dim)


@given(st.integers(1, 300), st.integers(0, 5))
def test_sampling_draws_the_same_tokens(vocabulary, padding):
    check_sampling(CPU, 24, vocabulary, padding)


def test_a_recording_replays_on_new_inputs_and_reuses_buffers():
    layer, x = nn.Linear(16, 16), torch.zeros(12, 16)
    addresses = set()

    def chain(kernels, x):
        for _ in range(20):
            x = kernels.add(x, kernels.gelu(kernels.project(x, layer)[0]))
            addresses.add(x.data_ptr())
        return x

    run = CPU.capture(lambda x: chain(CPU, x), x)
    assert len(addresses) <= 4
    for live in (12, 1, 5):
        x.normal_()
        assert_close(run(live), chain(REFERENCE, x[:live]), atol=1e-3, rtol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize(
    ("name", "features"), [("haswell", "+avx,+avx2,+fma,+f16c"), ("nehalem", "+sse4.2")]
)
def test_narrower_processors(name, features):
    """AVX2, and the portable form that a processor without it gets."""
    selection = "(projections and dtype2) or rounded_layers or (paged_attention and dtype1)"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", selection],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        check=True,
    )

"""The Triton kernels against the reference: on a GPU if there is one, or else interpreted."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.helpers import save_stock, stock_model, worst_greedy_gap
from tests.kernel_checks import (
    REFERENCE,
    check_attention,
    check_experts,
    check_rounded_layers,
    check_sampling,
)
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.engine import Engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.engine.shard_group import ShardGroup
from tokenmill.engine.sharding import load_shard

CudaKernels = pytest.importorskip("tokenmill.kernels.cuda.backend").CudaKernels
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KERNELS = CudaKernels(DEVICE)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_rowwise_operations_on_columns_of_a_fused_result():
    fused = 4 * torch.randn(3, 2 * 1100, device=DEVICE)
    assert_close(KERNELS.swiglu(*fused.chunk(2, 1)), REFERENCE.swiglu(*fused.chunk(2, 1)))
    heads = fused[:, 20:140].unflatten(1, (3, 40))
    rotation = REFERENCE.rotation(torch.tensor([0, 5, 900]), torch.rand(20), 1.1).to(DEVICE)
    assert_close(KERNELS.rotate(heads, rotation), REFERENCE.rotate(heads, rotation))


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 300, 40), (70, 37, 130)])
def test_layers(quantize, rows, inputs, outputs):
    check_rounded_layers(CudaKernels(DEVICE, quantize), quantize, rows, inputs, outputs)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize(("rows", "experts"), [(1, 7), (24, 3), (90, 2)])
def test_experts(quantize, rows, experts):
    x = torch.randn(rows, 24)
    routing = REFERENCE.route(x, nn.Linear(24, experts, bias=False), 2, True)
    check_experts(CudaKernels(DEVICE, quantize), quantize, x, routing)


@pytest.mark.parametrize(
    ("dtype", "chunks", "kv_heads", "group", "head_dim"),
    [
        (torch.float32, [(130, 1), (3, 1)], 1, 3, 40),
        (torch.float16, [(5, 9), (1, 1)], 2, 2, 8),
        (torch.int8, [(7, 2)], 2, 1, 16),
    ],
)
def test_paged_attention(dtype, chunks, kv_heads, group, head_dim):
    check_attention(KERNELS, dtype, chunks, kv_heads, group, head_dim)


@pytest.mark.parametrize(("rows", "vocabulary"), [(24, 70), (3, 9000)])
def test_sampling(rows, vocabulary):
    check_sampling(KERNELS, rows, vocabulary, padding=2)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt2"])
def test_padded_and_overlapped_steps_give_stock_greedy_tokens(
    tmp_path, tokenizer, monkeypatch, model_type
):
    monkeypatch.setattr("tokenmill.kernels.cuda.attention._MOST_SPLITS", 1)  # a quicker test
    stock = stock_model(model_type, num_hidden_layers=1, num_attention_heads=2)
    decoder = load_shard(
        ModelFolder.open(save_stock(stock, tokenizer, tmp_path)), KERNELS, ShardGroup(0, 1)
    )
    engine = Engine(decoder, 3, EngineOptions(), vocabulary=384)
    engine.overlaps, prompts = True, [[5, 6, 7], [8], [9, 10]]
    continuations = engine.generate(prompts, SamplingParams(max_tokens=3, temperature=0))
    for prompt, continuation in zip(prompts, continuations, strict=True):
        assert len(continuation) == 3
        assert worst_greedy_gap(stock, prompt, continuation) < 1e-4


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the other tests compile them")
def test_the_kernels_compile_for_an_h100():
    """The interpreter accepts much that the compiler refuses."""
    command = [sys.executable, "-m", "tests.compile_for_gpu"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = {"_product", "_write", "_attend", "_merge", "_rotate", "_swiglu", "_sample"}
    assert set(done.stdout.split()) == kernels

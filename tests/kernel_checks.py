"""Comparisons with the reference that each device's kernels must pass."""

import torch
from torch import nn
from torch.testing import assert_close

from tokenmill.kernels.interface import BLOCK_TOKENS, Draws, PageMap, Routing
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.kernels.rounding import round_weights

REFERENCE = ReferenceKernels()


def moved(kernels, *tensors):
    device = kernels.activations(torch.empty(0)).device
    return [tensor.to(device) for tensor in tensors]


def rounded(weight, quantize):
    """The floats that a rounded matrix, or a stack of them, stands for."""
    if quantize is None:
        return weight
    restored = round_weights(weight.flatten(0, -2), quantize).restored()
    return restored[:, : weight.shape[-1]].reshape(weight.shape)


def check_rounded_layers(kernels, quantize, rows, inputs, outputs):
    """Their error is that of rounding the weights, and no more."""
    x, layers = torch.randn(rows, inputs), [nn.Linear(inputs, n) for n in (outputs, 3)]
    for ours, layer in zip(kernels.project(*moved(kernels, x), *layers), layers, strict=True):
        expected = x @ rounded(layer.weight, quantize).T + layer.bias
        assert_close(ours.cpu(), expected, atol=5e-4, rtol=1e-4)
    table, ids = nn.Embedding(outputs, inputs), torch.randint(outputs, (rows,))
    weight = rounded(table.weight, quantize and "int8")
    assert_close(kernels.embed(*moved(kernels, ids), table).cpu(), weight[ids])
    logits = kernels.unembed(*moved(kernels, x), table.weight)
    assert_close(logits.cpu(), x @ weight.T, atol=5e-3, rtol=1e-4)


def check_experts(kernels, quantize, x, routing):
    experts, width = routing.logits.shape[1], x.shape[1]
    stacks = [*torch.randn(2, experts, 40, width) / 5, torch.randn(experts, width, 40) / 5]
    ours = kernels.mix_experts(*moved(kernels, x), Routing(*moved(kernels, *routing)), *stacks)
    expected = REFERENCE.mix_experts(x, routing, *(rounded(stack, quantize) for stack in stacks))
    tolerance = 1e-3 if quantize else 2e-5
    assert_close(ours.cpu(), expected, atol=tolerance, rtol=tolerance)


def check_attention(kernels, dtype, chunks, kv_heads, group, head_dim):
    """Each sequence has a first chunk in one step, and a second in the next."""
    blocks = -(-max(map(sum, chunks)) // BLOCK_TOKENS)
    tables, like = (
        torch.randperm(len(chunks) * blocks).view(-1, blocks),
        torch.empty(0, dtype=dtype),
    )
    pages = kernels.kv_pages(tables.numel(), kv_heads, head_dim, *moved(kernels, like))
    expected_pages = REFERENCE.kv_pages(tables.numel(), kv_heads, head_dim, like)
    for page in pages:  # what was never written must never count
        page.fill_(torch.nan if page.is_floating_point() else 127)
    for spans in ([(0, a) for a, _ in chunks], [(a, a + b) for a, b in chunks]):
        positions = torch.cat([torch.arange(*span) for span in spans])
        owners = torch.arange(len(spans)).repeat_interleave(torch.tensor([b - a for a, b in spans]))
        queries = torch.randn(len(positions), kv_heads * group, head_dim)
        new, places = (
            torch.randn(2, len(positions), kv_heads, head_dim),
            (positions, owners, tables),
        )
        ours = kernels.paged_attention(
            *moved(kernels, queries, *new), pages, PageMap(*moved(kernels, *places))
        )
        expected = REFERENCE.paged_attention(queries, *new, expected_pages, PageMap(*places))
        assert_close(ours.cpu(), expected, atol=1e-5, rtol=1e-5)


def check_sampling(kernels, rows, vocabulary, padding):
    def choose(*options):
        return torch.tensor(options)[torch.randint(len(options), (rows,))]

    logits = 3 * torch.randn(rows, vocabulary + padding)
    logits[:, vocabulary:] = 100
    draws = Draws(
        temperature=choose(0, 1e-5, 0.7, 1.5, 5),
        top_k=choose(0, 0, 1, 7, 1000),
        top_p=choose(1e-6, 0.5, 0.9, 1.0, 1.0),
        min_p=choose(0, 0, 0.1),
        key=torch.randint(2**63 - 1, (rows,)),
    )
    masked = torch.arange(0, rows, 2)
    allowed = torch.randint(-(2**31), 2**31, (len(masked), vocabulary // 32 + 1)).int() | 1
    own, *masks = moved(kernels, logits.clone(), masked, allowed)
    kernels.forbid(own, *masks)
    REFERENCE.forbid(logits, masked, allowed)
    assert torch.equal(own.cpu(), logits)
    ours = kernels.sample(own, vocabulary, Draws(*moved(kernels, *draws)))
    assert ours.tolist() == REFERENCE.sample(logits, vocabulary, draws).tolist()

import gguf
import pytest
import torch

from tokenmill.kernels.rounding import round_weights


def squared_error(a, b):
    return float((a - b).square().mean())


@pytest.mark.parametrize("tails", [1, 2], ids=["normal", "heavy-tailed"])
def test_int4_is_closer_than_q4_0(tails):
    weight = torch.randn(tails, 64, 512).prod(0)
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = round_weights(weight, "int4")
    assert (ours.levels.min(), ours.levels.max()) == (-8, 7)
    assert squared_error(ours.restored(), weight) < 0.8 * squared_error(theirs, weight)


def test_int8_is_within_half_a_step():
    weight = torch.randn(9, 64)
    steps = weight.abs().amax(1, keepdim=True) / 127
    assert ((round_weights(weight, "int8").restored() - weight).abs() <= 0.5001 * steps).all()


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_zeros_stay_zeros_beside_an_outlier(kind):
    weight = torch.zeros(2, 48)
    weight[1, 0] = 1e4
    torch.testing.assert_close(round_weights(weight, kind).restored(), weight, atol=0, rtol=1e-5)

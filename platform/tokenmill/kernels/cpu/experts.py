"""Sends rows to their experts and back. The experts themselves are grouped linear layers."""

from tokenmill.kernels.cpu.program import Share, portion
from tokenmill.kernels.cpu.rowwise import exponentiate, row_sum
from tokenmill.kernels.cpu.vector import LANES, Array, kernel, load, splat, store


@kernel
def route(
    share: Share, choices: Array, weights: Array, scratch: Array, logits: Array, normalize: int
) -> None:
    for row in portion(share, share.rows):
        left = scratch[row]
        divisor = exponentiate(left, logits[row], 1.0)
        for rank in range(choices.shape[1]):
            best = 0
            for expert in range(1, len(left)):
                if left[expert] > left[best]:
                    best = expert
            choices[row, rank], weights[row, rank] = best, left[best]
            left[best] = -1
        if normalize:
            divisor = row_sum(weights[row])
        for rank in range(choices.shape[1]):
            weights[row, rank] /= divisor


@kernel
def group_by_expert(
    share: Share, sources: Array, places: Array, bounds: Array, choices: Array
) -> None:
    """A counting sort, in one piece. Grouped row places[t, k] is token t, for its choice k."""
    for expert in range(len(bounds)):
        bounds[expert] = 0
    for row in range(share.rows):
        for rank in range(choices.shape[1]):
            places[row, rank] = bounds[choices[row, rank] + 1]
            bounds[choices[row, rank] + 1] += 1
    for expert in range(1, len(bounds)):
        bounds[expert] += bounds[expert - 1]
    for row in range(share.rows):
        for rank in range(choices.shape[1]):
            places[row, rank] += bounds[choices[row, rank]]
            sources[places[row, rank]] = row


@kernel
def combine(share: Share, out: Array, grouped: Array, places: Array, weights: Array) -> None:
    for row in portion(share, share.rows):
        for i in range(0, out.shape[1], LANES):
            mixed = splat(0)
            for rank in range(places.shape[1]):
                mixed += load(grouped[places[row, rank]], i) * weights[row, rank]
            store(out[row], i, mixed)

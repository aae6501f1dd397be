"""Orthogonalises the matrices in a flat update that is split over ranks, each on one owner."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from tokenmill.kernels.onednn import matmul
from tokenmill.training.fragments import Fragment
from tokenmill.training.ranks import Ranks

BUCKET_ELEMENTS = 1 << 22  # for each rank, which holds several copies of a bucket at once


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps on [count, outputs, inputs], scaled for the aspect ratio."""
    outputs, inputs = matrices.shape[1:]
    x = matrices.mT if outputs > inputs else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.to(torch.bfloat16 if x.is_cuda else x.dtype).contiguous()
    for _ in range(5):
        gram = matmul(x, x.mT)
        polynomial = matmul(gram, gram).mul_(2.0315).sub_(gram, alpha=4.7750)
        x = matmul(polynomial, x).add_(x, alpha=3.4445)
    return x.mT.float() * math.sqrt(outputs / inputs) if outputs > inputs else x.float()


@dataclass(frozen=True)
class _Matrix:
    shape: tuple[int, ...]
    parts: dict[int, int]  # rank -> how many elements it holds, in the order of the elements
    here: slice  # this rank's part, in its flat
    owner: int


class Orthogonalizer:
    """Serves one flat master. All ranks build theirs together, and call them together."""

    def __init__(self, fragments: Sequence[Fragment], ranks: Ranks) -> None:
        self._ranks = ranks = Ranks(0, 1, ranks.device) if fragments[0].replicated else ranks
        own_spans = [(fragment.start, fragment.end) for fragment in fragments]
        spans = ranks.gather(own_spans) if ranks.world > 1 else [own_spans]
        # A matrix that lies on one rank never travels, and its rank need wait for no other.
        local, shared = [], []
        for matrix in _matrices(fragments, spans, ranks.rank):
            if len(matrix.parts) > 1:
                shared.append(matrix)
            elif matrix.owner == ranks.rank:
                local.append(matrix)
        self._local, self._shared = _buckets(local), _buckets(shared)

    def __call__(self, update: Tensor) -> None:
        """In place."""
        for bucket in self._local:
            parts = [update[matrix.here] for matrix in bucket]
            for part, result in zip(parts, self._orthogonalize(bucket, parts), strict=True):
                part.copy_(result)
        for bucket in self._shared:
            self._through_owners(bucket, update)

    def _through_owners(self, bucket: list[_Matrix], update: Tensor) -> None:
        rank, everyone = self._ranks.rank, range(self._ranks.world)
        owned = [matrix for matrix in bucket if matrix.owner == rank]
        held = [[update[m.here] for m in bucket if m.owner == owner] for owner in everyone]
        wholes = [torch.empty(math.prod(m.shape), device=self._ranks.device) for m in owned]
        pieces: list[list[Tensor]] = [[] for _ in everyone]
        for matrix, whole in zip(owned, wholes, strict=True):
            for holder, piece in zip(
                matrix.parts, whole.split([*matrix.parts.values()]), strict=True
            ):
                pieces[holder].append(piece)

        self._exchange(held, into=pieces)
        for whole, result in zip(wholes, self._orthogonalize(owned, wholes), strict=True):
            whole.copy_(result)
        self._exchange(pieces, into=held)

    def _exchange(self, sent: list[list[Tensor]], into: list[list[Tensor]]) -> None:
        """Both list, for each other rank, the tensors that go to it or come from it."""
        nothing = torch.empty(0, device=self._ranks.device)
        outgoing = torch.cat([nothing, *(t.to(nothing.device) for group in sent for t in group)])
        out_sizes, in_sizes = ([sum(map(len, group)) for group in side] for side in (sent, into))
        incoming = nothing.new_empty(sum(in_sizes))
        dist.all_to_all_single(incoming, outgoing, in_sizes, out_sizes)
        targets = [tensor for group in into for tensor in group]
        for target, piece in zip(targets, incoming.split([*map(len, targets)]), strict=True):
            target.copy_(piece)

    def _orthogonalize(self, matrices: list[_Matrix], flats: list[Tensor]) -> list[Tensor]:
        """Matrices of one shape go through together."""
        by_shape, results = defaultdict(list), list(flats)
        for index, matrix in enumerate(matrices):
            by_shape[matrix.shape].append(index)
        for shape, indices in by_shape.items():
            stack = torch.stack([flats[index].view(shape) for index in indices])
            done = orthogonalize(stack.to(self._ranks.device)).flatten(1)
            for index, result in zip(indices, done, strict=True):
                results[index] = result
        return results


def _matrices(
    fragments: Sequence[Fragment], spans: list[list[tuple[int, int]]], rank: int
) -> Iterator[_Matrix]:
    """Each expert is a matrix of its own. Its owner is whichever holder has had least to do."""
    loads = [0] * len(spans)
    for index, fragment in enumerate(fragments):
        shape = fragment.shape[-2:]
        size = math.prod(shape)
        holders = sorted((*own[index], holder) for holder, own in enumerate(spans))
        for begin in range(0, math.prod(fragment.shape), size):
            overlaps = {r: min(end, begin + size) - max(start, begin) for start, end, r in holders}
            parts = {holder: length for holder, length in overlaps.items() if length > 0}
            owner = min(parts, key=loads.__getitem__)
            loads[owner] += size
            offset = fragment.offset + max(begin - fragment.start, 0)
            yield _Matrix(shape, parts, slice(offset, offset + parts.get(rank, 0)), owner)


def _buckets(matrices: list[_Matrix]) -> list[list[_Matrix]]:
    buckets: list[list[_Matrix]] = []
    loads: dict[int, int] = defaultdict(int)
    for matrix in matrices:
        if not buckets or loads[matrix.owner] >= BUCKET_ELEMENTS:
            buckets.append([])
            loads.clear()
        buckets[-1].append(matrix)
        loads[matrix.owner] += math.prod(matrix.shape)
    return buckets

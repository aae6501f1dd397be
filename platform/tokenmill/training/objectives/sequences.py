"""Runs a decoder on whole sequences that are woven together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenmill.data.weaving import Example, Woven, split_by_room, weave
from tokenmill.kernels.interface import Routing
from tokenmill.model.decoder import Decoder
from tokenmill.training.attention import path_attention
from tokenmill.training.cross_entropy import cross_entropy_sum, token_logprobs
from tokenmill.training.objectives.base import Objective, Sums, expert_sums


class Sequences(NamedTuple):
    """A micro-batch."""

    woven: Woven
    groups: list[int]  # which of the step's groups it holds, in order
    given: dict[str, Tensor]  # what the objective has worked out beforehand


@dataclass(frozen=True)
class Reading:
    """What a decoder made of a micro-batch."""

    decoder: Any
    batch: Any  # a Woven of tensors
    hidden: Tensor
    routings: list[Routing]

    @staticmethod
    def of(decoder: Decoder, woven: Woven, device: torch.device) -> "Reading":
        batch: Any = Woven(*(torch.from_numpy(array).to(device) for array in woven))  # type: ignore[arg-type]
        attend = path_attention(batch.paths, batch.places)
        return Reading(decoder, batch, *decoder(batch.tokens, batch.positions, attend))

    def cross_entropy(self) -> Tensor:
        return cross_entropy_sum(self._before_labels(), self.decoder.head_weight, self.batch.labels)

    def logprobs(self) -> Tensor:
        """Of each label."""
        return token_logprobs(self._before_labels(), self.decoder.head_weight, self.batch.labels)

    def values(self) -> Tensor:
        """Just before each label."""
        return self.decoder.value_head(self._before_labels())[:, 0].float()

    def scores(self) -> Tensor:
        """The value after each sequence's last token."""
        paths, lengths = self.batch.paths, self.batch.lengths
        ends = paths[torch.arange(len(lengths), device=paths.device), lengths - 1]
        return self.decoder.value_head(self.hidden[ends])[:, 0].float()

    def by_sequence(self, of_labels: Tensor) -> Tensor:
        sums = of_labels.new_zeros(len(self.batch.lengths))
        return sums.index_add(0, self.batch.owners, of_labels)

    def expert_sums(self) -> Sums:
        """Each sequence is a row, with the tokens that it shares counted as its own."""
        paths, lengths = self.batch.paths, self.batch.lengths
        present = torch.zeros_like(paths, dtype=torch.bool)
        present[: len(lengths)] = (
            torch.arange(paths.shape[1], device=paths.device) < lengths[:, None]
        )
        spread = [Routing(*(part[paths.flatten()] for part in own)) for own in self.routings]
        return expert_sums(spread, present)

    def _before_labels(self) -> Tensor:
        return self.hidden.index_select(0, self.batch.sources)


class OfSequences(Objective[Sequences]):
    def counts(self, batches: Sequence[Sequences]) -> Sums:
        return {
            "labels": torch.tensor(sum(len(batch.woven.labels) for batch in batches)),
            "tokens": torch.tensor(sum(batch.woven.lengths.sum() for batch in batches)),
            "rows": torch.tensor(sum(len(batch.woven.lengths) for batch in batches)),
            "groups": torch.tensor(sum(len(batch.groups) for batch in batches)),
        }

    def reading(self, decoder: Decoder, batch: Sequences) -> Reading:
        return Reading.of(decoder, batch.woven, self.ranks.device)

    def micro_batches(self, groups: Sequence[Sequence[Example]]) -> list[Sequences]:
        """A group is never split. A rank with fewer than the others gets empty ones."""
        parts = list(split_by_room(groups, self.execution.micro_batch * self.train.sequence_length))
        parts += [[]] * (max(1, *self.ranks.gather(len(parts))) - len(parts))
        return [Sequences(weave([e for n in part for e in groups[n]]), part, {}) for part in parts]

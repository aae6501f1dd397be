"""Next-token prediction on packed documents."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from tokenmill.data.loader import Loader
from tokenmill.data.packing import NO_LABEL, PackedRows, Sample
from tokenmill.model.decoder import Decoder
from tokenmill.training.attention import document_attention
from tokenmill.training.cross_entropy import cross_entropy_sum
from tokenmill.training.execution import Execution
from tokenmill.training.objectives.base import Objective, Sums, expert_sums
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks

if TYPE_CHECKING:
    from tokenmill.training.zero import ZeroModel


class Pretraining(Objective[PackedRows]):
    divisors: ClassVar = {"loss": "labels"}

    def __init__(self, plan: Plan, execution: Execution, ranks: Ranks) -> None:
        super().__init__(plan, execution, ranks)
        self._tokenizer = plan.data.load_tokenizer()
        self._text = Loader(plan.shards, "train", plan.train.sequence_length, plan.train.seed)
        self._held_out = Loader(plan.shards, "validation", plan.train.sequence_length)

    def read(self, first_sample: int) -> list[PackedRows]:
        numbers = range(first_sample, first_sample + self.train.batch_size)
        mine = [self._text[number] for number in self.ranks.share(numbers)]
        return self._micro_batches(self._text, mine, len(numbers))

    def batches(self, read: list[PackedRows], model: "ZeroModel") -> list[PackedRows]:
        return read

    def sums(self, decoder: Decoder, batch: PackedRows) -> Sums:
        tokens, positions, labels, present = (
            torch.from_numpy(a).to(self.ranks.device) for a in batch
        )
        execution = self.execution
        dtype = torch.bfloat16 if execution.bf16 else torch.float32
        attend = document_attention(positions, dtype, flex=execution.gpu and execution.compile)
        hidden, routings = decoder(tokens.flatten(), positions.flatten(), attend)
        loss = cross_entropy_sum(hidden, decoder.head_weight, labels.flatten())
        return {"loss": loss} | expert_sums(routings, present)

    def counts(self, batches: Sequence[PackedRows]) -> Sums:
        return {
            "labels": torch.tensor(sum((batch.labels != NO_LABEL).sum() for batch in batches)),
            "tokens": torch.tensor(sum(batch.present.sum() for batch in batches)),
            "rows": torch.tensor(sum(batch.present[:, 0].sum() for batch in batches)),
        }

    def progress(self, samples_seen: int) -> dict[str, Any]:
        return self._text.progress(samples_seen)

    def validate(self, model: "ZeroModel") -> dict[str, Any]:
        if not (samples := self._held_out.spread(self.train.validation_rows)):
            return {}
        batches = self._micro_batches(self._held_out, self.ranks.share(samples), len(samples))
        sums, counts = self.totals(model, batches)
        rows = (labels[labels != NO_LABEL] for batch in batches for labels in batch.labels)
        own = sum(len(self._tokenizer.decode(labels.tolist()).encode()) for labels in rows)
        size = self.ranks.sum({"bytes": torch.tensor(own)})["bytes"].clamp(min=1)
        in_bits = float(sums["loss"] / size) / math.log(2)
        return self.validation_metrics(sums, counts) | {"validation_bits_per_byte": in_bits}

    def _micro_batches(
        self, text: Loader, samples: Sequence[Sample], over_all_ranks: int
    ) -> list[PackedRows]:
        """All ranks get as many, and of one shape, with padding where they run out of rows."""
        per_rank = math.ceil(self.train.batch_size / self.ranks.world)
        rows = math.ceil(per_rank / math.ceil(per_rank / self.execution.micro_batch))
        starts = range(0, math.ceil(over_all_ranks / self.ranks.world), rows)
        return [text.rows(samples[start : start + rows], at_least=rows) for start in starts]

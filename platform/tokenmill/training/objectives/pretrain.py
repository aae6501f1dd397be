"""Next-token prediction on packed documents."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.data.loader import Loader
from tokenmill.data.packing import NO_LABEL, PackedRows, Sample
from tokenmill.model.decoder import Decoder
from tokenmill.model.moe import balance_loss, expert_tokens, router_z_loss
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.attention import document_attention
from tokenmill.training.cross_entropy import cross_entropy_sum
from tokenmill.training.execution import Execution
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks

Sums = dict[str, Tensor]


class _LossSums(nn.Module):
    def __init__(self, decoder: Decoder, execution: Execution, device: torch.device) -> None:
        super().__init__()
        self.decoder, self._execution, self._device = decoder, execution, device

    def forward(self, batch: PackedRows) -> Sums:
        tokens, positions, labels, present = (torch.from_numpy(a).to(self._device) for a in batch)
        execution = self._execution
        dtype = torch.bfloat16 if execution.bf16 else torch.float32
        attend = document_attention(positions, dtype, flex=execution.gpu and execution.compile)
        hidden, routings = self.decoder(tokens.flatten(), positions.flatten(), attend)
        sums = {"loss": cross_entropy_sum(hidden, self.decoder.head_weight, labels.flatten())}
        if routings:
            for name, term in (("balance_loss", balance_loss), ("router_z_loss", router_z_loss)):
                sums[name] = torch.stack([term(r, present).sum() for r in routings]).mean()
            sums["expert_tokens"] = torch.stack([expert_tokens(r, present) for r in routings])
        return sums


class Pretraining:
    """Supplies the loop with batches, loss sums, and the counts that divide them."""

    def __init__(
        self, plan: Plan, execution: Execution, ranks: Ranks, tokenizer: Tokenizer
    ) -> None:
        self._train, self._execution, self._ranks = plan.train, execution, ranks
        self._tokenizer = tokenizer
        self._folders = list(plan.data.shares)
        self._text = Loader(plan.data, "train", plan.train.sequence_length, plan.train.seed)
        self._held_out = Loader(plan.data, "validation", plan.train.sequence_length)

    def module(self, decoder: Decoder) -> nn.Module:
        return _LossSums(decoder, self._execution, self._ranks.device)

    def batches(self, first_sample: int) -> list[PackedRows]:
        """This rank's micro-batches, of the step that begins with that sample."""
        numbers = range(first_sample, first_sample + self._train.batch_size)
        mine = numbers[self._ranks.rank :: self._ranks.world]
        return self._micro_batches(self._text, [self._text[n] for n in mine], len(numbers))

    def validation_batches(self) -> list[PackedRows]:
        samples = self._held_out.spread(self._train.validation_rows)
        mine = samples[self._ranks.rank :: self._ranks.world]
        return self._micro_batches(self._held_out, mine, len(samples))

    def counts(self, batches: Sequence[PackedRows]) -> Sums:
        return {
            "labels": torch.tensor(sum((batch.labels != NO_LABEL).sum() for batch in batches)),
            "tokens": torch.tensor(sum(batch.present.sum() for batch in batches)),
            "rows": torch.tensor(sum(batch.present[:, 0].sum() for batch in batches)),
        }

    def loss(self, sums: Sums, counts: Sums) -> Tensor:
        means = _means(sums, counts)
        weights = {
            "balance_loss": self._train.balance_loss,
            "router_z_loss": self._train.router_z_loss,
        }
        return torch.stack([weights.get(name, 1) * mean for name, mean in means.items()]).sum()

    def metrics(self, sums: Sums, counts: Sums, samples_seen: int) -> dict[str, Any]:
        metrics = {name: float(mean) for name, mean in _means(sums, counts).items()}
        if (tokens := sums.get("expert_tokens")) is not None:
            metrics["max_expert_load"] = float((tokens / tokens.mean(1, keepdim=True)).max())
        epochs = self._text.epochs(samples_seen)
        by_set = {"epochs": dict(zip(self._folders, epochs, strict=True))} if epochs[1:] else {}
        return metrics | {"epoch": max(epochs)} | by_set

    def label_bytes(self, batches: Sequence[PackedRows]) -> int:
        rows = (labels[labels != NO_LABEL] for batch in batches for labels in batch.labels)
        return sum(len(self._tokenizer.decode(labels.tolist()).encode()) for labels in rows)

    def validation_metrics(self, sums: Sums, counts: Sums) -> dict[str, Any]:
        metrics: dict[str, Any] = {
            "validation_loss": float(_means(sums, counts)["loss"]),
            "validation_bits_per_byte": float(sums["loss"] / counts["bytes"].clamp(min=1))
            / math.log(2),
        }
        if (tokens := sums.get("expert_tokens")) is not None:
            metrics["expert_load"] = (
                (tokens / tokens.sum(1, keepdim=True)).round(decimals=4).tolist()
            )
        return metrics

    def _micro_batches(
        self, text: Loader, samples: list[Sample], over_all_ranks: int
    ) -> list[PackedRows]:
        """All ranks get as many, and of one shape, with padding where they run out of rows."""
        per_rank = math.ceil(self._train.batch_size / self._ranks.world)
        rows = math.ceil(per_rank / math.ceil(per_rank / self._execution.micro_batch))
        starts = range(0, math.ceil(over_all_ranks / self._ranks.world), rows)
        return [text.rows(samples[start : start + rows], at_least=rows) for start in starts]


def _means(sums: Sums, counts: Sums) -> Sums:
    divisors = {"loss": "labels", "balance_loss": "rows", "router_z_loss": "tokens"}
    return {
        name: sums[name] / max(int(counts[by]), 1) for name, by in divisors.items() if name in sums
    }

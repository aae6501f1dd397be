"""Objectives on the chats or pairs in shards: SFT, DPO and reward modelling."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.data.loader import Loader
from tokenmill.data.packing import Sample
from tokenmill.data.shards import Split
from tokenmill.data.weaving import Example
from tokenmill.model.decoder import Decoder
from tokenmill.training.execution import Execution
from tokenmill.training.objectives.base import Sums
from tokenmill.training.objectives.references import References
from tokenmill.training.objectives.sequences import OfSequences, Sequences
from tokenmill.training.parameters import starting_parameters
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks

if TYPE_CHECKING:
    from tokenmill.training.zero import ZeroModel

log = logging.getLogger(__name__)

Key = tuple[Split, Sample]
Read = list[tuple[Key, list[Example]]]
_REFERENCES_AT_ONCE = 256  # on each rank


class _OfShards(OfSequences):
    def __init__(self, plan: Plan, execution: Execution, ranks: Ranks) -> None:
        super().__init__(plan, execution, ranks)
        length, seed = plan.train.sequence_length, plan.train.seed
        self._loaders: dict[Split, Loader] = {
            "train": Loader(plan.shards, "train", length, seed, whole=True),
            "validation": Loader(plan.shards, "validation", length, whole=True),
        }
        self._longest = (
            self._loaders["train"].longest(self.train.batch_size) if plan.stop_at else []
        )

    def read(self, first_sample: int) -> Read:
        return self._read(self._keys(range(first_sample, first_sample + self.train.batch_size)))

    def batches(self, read: Read, model: "ZeroModel") -> list[Sequences]:
        return self.micro_batches([group for _, group in read])

    def progress(self, samples_seen: int) -> dict[str, Any]:
        return self._loaders["train"].progress(samples_seen)

    def validate(self, model: "ZeroModel") -> dict[str, Any]:
        if not (keys := self._held_out()):
            return {}
        return self.validation_metrics(*self.totals(model, self.batches(self._read(keys), model)))

    def _keys(self, numbers: range) -> list[Key]:
        if longest := self._longest:  # a rehearsal
            return [("train", longest[number % len(longest)]) for number in numbers]
        return [("train", self._loaders["train"][number]) for number in numbers]

    def _held_out(self) -> list[Key]:
        samples = self._loaders["validation"].spread(self.train.validation_rows)
        return [("validation", sample) for sample in samples]

    def _read(self, keys: Sequence[Key]) -> Read:
        """This rank's share, by length, so that a micro-batch's sequences are alike."""
        read = [(key, self._loaders[key[0]].examples(key[1])) for key in self.ranks.share(keys)]
        return sorted(read, key=lambda own: max(len(example.ids) for example in own[1]))


class Sft(_OfShards):
    divisors: ClassVar = {"loss": "labels"}

    def sums(self, decoder: Decoder, batch: Sequences) -> Sums:
        reading = self.reading(decoder, batch)
        return {"loss": reading.cross_entropy()} | reading.expert_sums()


def _preference_sums(rewards: Tensor) -> Sums:
    """Bradley and Terry's loss, from the reward of each chosen and rejected answer in turn."""
    margins = rewards[0::2] - rewards[1::2]
    return {
        "loss": -F.logsigmoid(margins).sum(),
        "margin": margins.sum(),
        "accuracy": (margins > 0).sum(),
    }


class RewardModelling(_OfShards):
    divisors: ClassVar = dict.fromkeys(["loss", "margin", "accuracy"], "groups")

    def sums(self, decoder: Decoder, batch: Sequences) -> Sums:
        reading = self.reading(decoder, batch)
        return _preference_sums(reading.scores()) | reading.expert_sums()


class Dpo(_OfShards):
    divisors: ClassVar = dict.fromkeys(["loss", "margin", "accuracy", "chosen_reward"], "groups")

    def prepare(self, model: "ZeroModel", samples: range) -> None:
        """The run starts as its own reference, so no second model is ever held."""
        self._references = known = References(self.plan, self.execution, self.ranks)
        if not (keys := sorted({*self._keys(samples), *self._held_out()} - known.logprobs.keys())):
            return
        model.load_weights(starting_parameters(self.plan))
        for start in range(0, len(keys), size := _REFERENCES_AT_ONCE * self.ranks.world):
            log.info("Reference log-probabilities: %d of %d pairs", start, len(keys))
            read, found = self._read(keys[start : start + size]), dict[Key, list[float]]()
            for batch in super().batches(read, model):
                with torch.no_grad():
                    pairs = model.forward(batch, self._logprobs).view(-1, 2).tolist()
                found.update(zip((read[n][0] for n in batch.groups), pairs, strict=True))
            known.add(found, is_last=start + size >= len(keys))

    def batches(self, read: Read, model: "ZeroModel") -> list[Sequences]:
        batches, known = super().batches(read, model), self._references.logprobs
        for batch in batches:
            pairs = [known[read[number][0]] for number in batch.groups]
            batch.given["reference"] = torch.tensor(pairs, device=self.ranks.device).flatten()
        return batches

    def sums(self, decoder: Decoder, batch: Sequences) -> Sums:
        reading = self.reading(decoder, batch)
        rewards = self.train.beta * (
            reading.by_sequence(reading.logprobs()) - batch.given["reference"]
        )
        chosen = {"chosen_reward": rewards[0::2].sum()}
        return _preference_sums(rewards) | chosen | reading.expert_sums()

    def _logprobs(self, decoder: Decoder, batch: Sequences) -> Tensor:
        reading = self.reading(decoder, batch)
        return reading.by_sequence(reading.logprobs())

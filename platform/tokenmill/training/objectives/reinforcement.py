"""Objectives that learn from the model's own replies: GRPO and PPO."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from tokenmill.data.order import SampleOrder
from tokenmill.model.decoder import Decoder
from tokenmill.training.execution import Execution
from tokenmill.training.objectives.base import Sums
from tokenmill.training.objectives.frozen import load_frozen
from tokenmill.training.objectives.rollouts import Rollout, Rollouts
from tokenmill.training.objectives.sequences import OfSequences, Sequences
from tokenmill.training.plan import Plan
from tokenmill.training.prompts import Prompt, Prompts
from tokenmill.training.ranks import Ranks

if TYPE_CHECKING:
    from tokenmill.training.zero import ZeroModel

Seeded = list[tuple[object, Prompt]]
_LARGEST_LOG_RATIO = 20  # so that one token's exponential cannot overflow


class _OnPolicy(OfSequences):
    divisors: ClassVar = {
        **dict.fromkeys(["loss", "clipped", "value_loss"], "labels"),
        **dict.fromkeys(["reward", "kl", "reply_tokens", "stop_rate"], "rows"),
    }

    def __init__(self, plan: Plan, execution: Execution, ranks: Ranks) -> None:
        super().__init__(plan, execution, ranks)
        assert isinstance(plan.data, Prompts)
        self._prompts, self._held_out = plan.data.train, plan.data.validation
        if plan.stop_at:  # a rehearsal
            longest = sorted(self._prompts, key=lambda prompt: -len(prompt.ids))
            self._prompts = longest[: self.train.batch_size]
        self._order = SampleOrder([len(self._prompts)], self.train.seed, plan.data.fingerprint)
        self._rollouts, self._reference = Rollouts(plan, execution, ranks), None
        if self.train.kl_weight:
            start = plan.open_init()
            self._reference = load_frozen(start, plan.model, ranks.device, execution.bf16)

    @abstractmethod
    def _add_advantages(
        self, batches: list[Sequences], rollouts: Sequence[Rollout], model: "ZeroModel"
    ) -> None: ...

    def read(self, first_sample: int) -> Seeded:
        numbers = self.ranks.share(range(first_sample, first_sample + self.train.batch_size))
        return [(number, self._prompts[self._order[number][1]]) for number in numbers]

    @torch.no_grad()
    def batches(self, read: Seeded, model: "ZeroModel") -> list[Sequences]:
        rollouts = self._rollouts.draw(read, self.train.group_size, model)
        batches = self._woven(rollouts)
        self._add_advantages(batches, rollouts, model)
        return batches

    def progress(self, samples_seen: int) -> dict[str, Any]:
        return {"epoch": samples_seen / len(self._prompts)}

    def validate(self, model: "ZeroModel") -> dict[str, Any]:
        """Always with the same noise, so that only the weights move its reward."""
        if not (prompts := self._held_out[: self.train.validation_rows]):
            return {}
        seeded: Seeded = [(("validation", n), prompt) for n, prompt in enumerate(prompts)]
        batches = self._woven(self._rollouts.draw(self.ranks.share(seeded), 1, model))
        return self.validation_metrics(*self.totals(model, batches))

    def _woven(self, rollouts: Sequence[Rollout]) -> list[Sequences]:
        batches = self.micro_batches([[rollout.example] for rollout in rollouts])
        for batch in batches:
            own = [rollouts[number] for number in batch.groups]
            batch.given["rewards"] = self._tensor([rollout.reward for rollout in own])
            batch.given["stopped"] = self._tensor([rollout.reply.stopped for rollout in own])
            if self._reference:
                batch.given["reference"] = self.reading(self._reference, batch).logprobs()
        return batches

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.ranks.device)

    def _policy_sums(self, logprobs: Tensor, given: Sums) -> Sums:
        """A step's first pass has the weights that drew the replies, so it records their odds."""
        drawn = given.setdefault("drawn", logprobs.detach())
        sums = {"reward": given["rewards"].sum(), "stop_rate": given["stopped"].sum()}
        sums["reply_tokens"] = self._tensor(len(logprobs))
        if "reference" in given:
            sums["kl"] = (drawn - given["reference"]).sum()
        if (advantages := given.get("advantages")) is not None:
            ratios, reach = (logprobs - drawn).exp(), self.train.clip_range
            gains, bounded = ratios * advantages, ratios.clamp(1 - reach, 1 + reach) * advantages
            sums |= {"loss": -gains.minimum(bounded).sum(), "clipped": (bounded < gains).sum()}
        return sums


class Grpo(_OnPolicy):
    """A reply's advantage is its reward against the others to its prompt."""

    def sums(self, decoder: Decoder, batch: Sequences) -> Sums:
        reading = self.reading(decoder, batch)
        sums = self._policy_sums(logprobs := reading.logprobs(), batch.given)
        if "loss" in sums and "reference" in batch.given:
            gaps = (batch.given["reference"] - logprobs).clamp(max=_LARGEST_LOG_RATIO)
            sums["loss"] = sums["loss"] + self.train.kl_weight * (gaps.exp() - gaps - 1).sum()
        return sums | reading.expert_sums()

    def _add_advantages(
        self, batches: list[Sequences], rollouts: Sequence[Rollout], model: "ZeroModel"
    ) -> None:
        groups = np.array([rollout.reward for rollout in rollouts]).reshape(
            -1, self.train.group_size
        )
        spread = groups.std(1, ddof=1, keepdims=True) + 1e-4
        advantages = ((groups - groups.mean(1, keepdims=True)) / spread).ravel()
        for batch in batches:
            batch.given["advantages"] = self._tensor(advantages[batch.groups][batch.woven.owners])


class Ppo(_OnPolicy):
    """A token's advantage comes from a value head. The KL penalty is part of its reward."""

    def sums(self, decoder: Decoder, batch: Sequences) -> Sums:
        reading = self.reading(decoder, batch)
        sums, values = self._policy_sums(reading.logprobs(), batch.given), reading.values()
        if "loss" in sums:
            sums["value_loss"] = (values - batch.given["returns"]).square().sum() / 2
            sums["loss"] = sums["loss"] + self.train.value_weight * sums["value_loss"]
        return sums | reading.expert_sums()

    def _add_advantages(
        self, batches: list[Sequences], rollouts: Sequence[Rollout], model: "ZeroModel"
    ) -> None:
        for batch in batches:
            given, (drawn, values) = batch.given, model.forward(batch, self._logprobs_and_values)
            penalties = self.train.kl_weight * (drawn - given.get("reference", drawn))
            last = np.diff(batch.woven.owners, append=-1) != 0
            rewards = -penalties.cpu().numpy()
            rewards[last] += given["rewards"].cpu().numpy()
            advantages = self._tensor(
                gae(rewards, values.cpu().numpy(), last, self.train.gae_lambda)
            )
            given |= {"drawn": drawn, "advantages": advantages, "returns": advantages + values}
        own = torch.cat([batch.given["advantages"] for batch in batches]).double()
        moments = self.ranks.sum({str(power): own.pow(power).sum() for power in range(3)})
        mean, square = (float(moments[power] / moments["0"]) for power in "12")
        for batch in batches:
            batch.given["advantages"].sub_(mean).div_(max(square - mean**2, 0) ** 0.5 + 1e-6)

    def _logprobs_and_values(self, decoder: Decoder, batch: Sequences) -> tuple[Tensor, Tensor]:
        reading = self.reading(decoder, batch)
        return reading.logprobs(), reading.values()


def gae(rewards: np.ndarray, values: np.ndarray, last: np.ndarray, decay: float) -> list[float]:
    """Generalised advantage estimates, undiscounted, of replies laid end to end."""
    advantages, following, next_value = [], 0.0, 0.0
    for reward, value, is_last in zip(
        *(a[::-1].tolist() for a in (rewards, values, last)), strict=True
    ):
        following = reward - value + (0 if is_last else next_value + decay * following)
        advantages.append(following)
        next_value = value
    return advantages[::-1]

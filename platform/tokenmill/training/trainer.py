"""One worker's model and position in the data, and what can be done with them."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from tokenmill.checkpoint.load import StoredTensors
from tokenmill.checkpoint.manifest import TRAINING_STATE
from tokenmill.engine.engine import Engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.kernels.interface import BLOCK_TOKENS
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.messages import Message
from tokenmill.training.blocks import prepare_blocks
from tokenmill.training.config import ON_POLICY
from tokenmill.training.execution import Execution
from tokenmill.training.guard import SpikeGuard
from tokenmill.training.objectives.base import Sums, add_up
from tokenmill.training.objectives.choice import OBJECTIVES
from tokenmill.training.parameters import frozen_parameters, starting_parameters
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks
from tokenmill.training.schedules import rate_share
from tokenmill.training.zero import ZeroModel

_SAMPLE_TOKENS = 48


class Trainer:
    """All ranks call each method together."""

    def __init__(self, plan: Plan, execution: Execution, ranks: Ranks) -> None:
        self._plan, self._ranks = plan, ranks
        self.tokenizer = plan.data.load_tokenizer()
        self._objective = OBJECTIVES[plan.train.objective](plan, execution, ranks)
        self.model = ZeroModel(plan, execution, ranks, self._objective.module)
        prepare_blocks(self.model.decoder, plan.train, execution)
        self.guard = SpikeGuard(plan.train)
        self.steps = self._samples = 0
        self._restore()
        self._reader = ThreadPoolExecutor(1, "data")
        self._next_batches = self._read_ahead()

    def step(self) -> dict[str, Any]:
        # The reward of a model's own replies means little without the one that it began with.
        is_first = not self.steps and self._plan.train.objective in ON_POLICY
        initial = (
            {f"initial_{key}": value for key, value in self.validate().items()} if is_first else {}
        )
        began = time.perf_counter()
        read = self._next_batches.result()
        waited = time.perf_counter() - began
        self.steps += 1
        self._samples += self._plan.train.batch_size
        self._next_batches = self._read_ahead()

        batches = self._objective.batches(read, self.model)
        counts = self._ranks.sum(self._objective.counts(batches))
        share = rate_share(self._plan.train, self.steps)
        for _ in range(self._plan.train.passes):
            if "skipped" in (metrics := self._update(batches, counts, share)):
                break
        elapsed = self._ranks.sum({"seconds": torch.tensor(time.perf_counter() - began)})
        seconds = float(elapsed["seconds"]) / self._ranks.world
        return {
            "step": self.steps,
            **metrics,
            **self._objective.progress(self._samples),
            "learning_rate": share * self._plan.train.learning_rate,
            "tokens_per_s": int(counts["tokens"]) / seconds,
            "workers": self._ranks.world,
            "step_s": seconds,
            "data_wait_s": waited,
            **initial,
        }

    @torch.no_grad()
    def validate(self) -> dict[str, Any]:
        # On a CPU this is too little work to repay another graph. A GPU's attention needs one.
        with torch.compiler.set_stance(
            "default" if self._ranks.device.type == "cuda" else "force_eager"
        ):
            return self._objective.validate(self.model)

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def sample(self) -> list[str]:
        """Continuations of `train.sample_prompts`. Their fixed length keeps the ranks in step."""
        context, tokenizer = self._plan.model.context, self.tokenizer
        new_tokens = min(_SAMPLE_TOKENS, context // 2)
        prompts = [
            self._encode(text)[new_tokens - context :] for text in self._plan.train.sample_prompts
        ]
        blocks = -(-(max(map(len, prompts), default=0) + new_tokens) // BLOCK_TOKENS)
        params = SamplingParams(max_tokens=new_tokens, temperature=0.8, seed=0, ignore_eos=True)
        with self.model.head_gathered():
            engine = Engine(self.model.decoder, blocks, EngineOptions(), tokenizer.vocab_size)
            continuations = engine.generate(prompts, params)
        return [tokenizer.decode(a + b) for a, b in zip(prompts, continuations, strict=True)]

    def counters(self) -> dict[str, int | float]:
        return {
            "samples": self._samples,
            "updates": self.model.optimizer.updates,
            "usual_norm": self.guard.usual_norm,
            "skipped_in_a_row": self.guard.skipped_in_a_row,
        }

    def close(self) -> None:
        self._reader.shutdown()
        self.model.close()

    def _encode(self, prompt: str) -> list[int]:
        if self._plan.train.objective == "pretrain":
            return self.tokenizer.encode_prompt(prompt)
        return ChatRenderer(self.tokenizer).encode([Message("user", prompt)], True).ids

    def _update(self, batches: Sequence[Any], counts: Sums, share: float) -> dict[str, Any]:
        sums = self._ranks.sum(add_up(self._learn_from(batch, counts) for batch in batches))
        metrics, updates = self._objective.metrics(sums, counts), self.model.optimizer.updates

        def objection(norm: float) -> str | None:
            return self.guard.objection(metrics["loss"], norm, updates)

        norm = metrics["grad_norm"] = self.model.step(share, lambda norm: objection(norm) is None)
        if skipped := objection(norm):
            metrics["skipped"] = skipped
        self.guard.record(norm, skipped)
        return metrics

    def _learn_from(self, batch: Any, counts: Sums) -> Sums:
        sums = self.model.forward(batch)
        self.model.backward(self._objective.loss(sums, counts))
        return sums

    def _read_ahead(self) -> Future[Any]:
        return self._reader.submit(self._objective.read, self._samples)

    def _restore(self) -> None:
        plan = self._plan
        # Rank 0 decides, in case the ranks' views of the storage differ.
        point = self._ranks.gather(plan.resume_point() if self._ranks.rank == 0 else None)[0]
        if point is not None:
            self.steps, self._samples = point[1].step, int(point[1].state["samples"])
        left = (plan.last_step - self.steps) * plan.train.batch_size
        self._objective.prepare(self.model, range(self._samples, self._samples + left))
        if point is None:
            self.model.load_weights(starting_parameters(plan))
            return
        stored, state = StoredTensors(point[0] / TRAINING_STATE, "state"), point[1].state
        self.model.load_state(lambda name, kind: stored[f"{name}/{kind}"])
        self.model.load_weights(frozen_parameters(plan))
        self.model.optimizer.updates = int(state["updates"])
        self.guard = SpikeGuard(plan.train, state["usual_norm"], int(state["skipped_in_a_row"]))

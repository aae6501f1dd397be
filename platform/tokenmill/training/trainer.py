"""One worker's model and position in the data, and what can be done with them."""

import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import StoredTensors, read_parameters
from tokenmill.checkpoint.manifest import TRAINING_STATE
from tokenmill.data.packing import PackedRows
from tokenmill.engine.engine import Engine
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.kernels.interface import BLOCK_TOKENS
from tokenmill.training.blocks import prepare_blocks
from tokenmill.training.execution import Execution
from tokenmill.training.guard import SpikeGuard
from tokenmill.training.objectives.pretrain import Pretraining, Sums
from tokenmill.training.parameters import initial_parameters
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
        self._objective = Pretraining(plan, execution, ranks, self.tokenizer)
        self.model = ZeroModel(plan, execution, ranks, self._objective.module)
        prepare_blocks(self.model.decoder, plan.train, execution)
        self.guard = SpikeGuard(plan.train)
        self.steps = self._samples = 0
        self._restore()
        self._reader = ThreadPoolExecutor(1, "data")
        self._next_batches = self._read_ahead()

    def step(self) -> dict[str, Any]:
        began = time.perf_counter()
        batches = self._next_batches.result()
        waited = time.perf_counter() - began
        self.steps += 1
        self._samples += self._plan.train.batch_size
        self._next_batches = self._read_ahead()

        counts = self._ranks.sum(self._objective.counts(batches))
        sums = self._ranks.sum(_total(self._learn_from(batch, counts) for batch in batches))
        metrics = self._objective.metrics(sums, counts, self._samples)
        share, updates = rate_share(self._plan.train, self.steps), self.model.optimizer.updates

        def objection(norm: float) -> str | None:
            return self.guard.objection(metrics["loss"], norm, updates)

        norm = self.model.step(share, lambda norm: objection(norm) is None)
        if skipped := objection(norm):
            metrics["skipped"] = skipped
        self.guard.record(norm, skipped)
        elapsed = self._ranks.sum({"seconds": torch.tensor(time.perf_counter() - began)})
        seconds = float(elapsed["seconds"]) / self._ranks.world
        return {
            "step": self.steps,
            **metrics,
            "grad_norm": norm,
            "learning_rate": share * self._plan.train.learning_rate,
            "tokens_per_s": int(counts["tokens"]) / seconds,
            "workers": self._ranks.world,
            "step_s": seconds,
            "data_wait_s": waited,
        }

    @torch.no_grad()
    def validate(self) -> dict[str, Any]:
        objective = self._objective
        if not (batches := objective.validation_batches()):
            return {}
        counts = objective.counts(batches) | {"bytes": torch.tensor(objective.label_bytes(batches))}
        # On a CPU this is too little work to repay another graph. A GPU's attention needs one.
        with torch.compiler.set_stance(
            "default" if self._ranks.device.type == "cuda" else "force_eager"
        ):
            sums = _total(self.model.forward(batch) for batch in batches)
        return objective.validation_metrics(self._ranks.sum(sums), self._ranks.sum(counts))

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def sample(self) -> list[str]:
        """Continuations of `train.sample_prompts`. Their fixed length keeps the ranks in step."""
        context, tokenizer = self._plan.model.context, self.tokenizer
        new_tokens = min(_SAMPLE_TOKENS, context // 2)
        prompts = [
            tokenizer.encode_prompt(text)[new_tokens - context :]
            for text in self._plan.train.sample_prompts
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

    def _learn_from(self, batch: PackedRows, counts: Sums) -> Sums:
        sums = self.model.forward(batch)
        self.model.backward(self._objective.loss(sums, counts))
        return sums

    def _read_ahead(self) -> Future[list[PackedRows]]:
        return self._reader.submit(self._objective.batches, self._samples)

    def _restore(self) -> None:
        plan = self._plan
        # Rank 0 decides, in case the ranks' views of the storage differ.
        point = self._ranks.gather(plan.resume_point() if self._ranks.rank == 0 else None)[0]
        if point is not None:
            folder, manifest = point
            stored, state = StoredTensors(folder / TRAINING_STATE, "state"), manifest.state
            self.model.load_state(lambda name, kind: stored[f"{name}/{kind}"])
            self.steps, self._samples = manifest.step, int(state["samples"])
            self.model.optimizer.updates = int(state["updates"])
            self.guard = SpikeGuard(plan.train, state["usual_norm"], int(state["skipped_in_a_row"]))
        elif plan.init is not None:
            self.model.load_weights(read_parameters(ModelFolder.open(plan.init)))
        else:
            self.model.load_weights(initial_parameters(plan.model, plan.train.seed))


def _total(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for part in parts:
        total = {name: value.detach().double() + total.get(name, 0) for name, value in part.items()}
    return total

"""Draws replies from the weights being trained, through the engine, and rewards them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from tokenmill.artifacts import fingerprint
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.data.weaving import Example, split_by_room, weave
from tokenmill.engine.loading import engine_over
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.request import SamplingParams
from tokenmill.errors import UserError
from tokenmill.evaluation.asking import Answer, Asker
from tokenmill.evaluation.subject import Reply
from tokenmill.model.lora import LowRank, factors_in
from tokenmill.training.execution import Execution
from tokenmill.training.objectives.frozen import load_frozen
from tokenmill.training.objectives.sequences import Reading
from tokenmill.training.parameters import frozen_parameters
from tokenmill.training.plan import Plan
from tokenmill.training.prompts import Prompt
from tokenmill.training.ranks import Ranks

if TYPE_CHECKING:
    from tokenmill.training.zero import ZeroModel

_TRAINED = "trained"  # LoRA's factors stay apart, as merging in bf16 would round them away


class Rollout(NamedTuple):
    example: Example
    reply: Reply
    reward: float


class Rollouts:
    def __init__(self, plan: Plan, execution: Execution, ranks: Ranks) -> None:
        assert plan.reward
        self._plan, self._execution, self._ranks = plan, execution, ranks
        self._tokenizer, self._reward = plan.data.load_tokenizer(), plan.reward
        self._dtype = torch.bfloat16 if execution.bf16 else torch.float32
        # A CPU's engine computes in fp32, whatever type the weights have.
        frozen = frozen_parameters(plan)
        self._frozen = {n: own.to(self._dtype) if execution.gpu else own for n, own in frozen}
        if self._reward.model:
            judge = ModelFolder.open(self._reward.model)
            self._reward_model = load_frozen(judge, judge.config, ranks.device, execution.bf16)

    def draw(
        self, prompts: Sequence[tuple[object, Prompt]], count: int, model: "ZeroModel"
    ) -> list[Rollout]:
        """`count` for each prompt in turn. What comes with a prompt seeds its replies."""
        examples, replies = self._generate(prompts, count, model)
        asked, rewards, failure = [prompt for _, prompt in prompts for _ in range(count)], [], None
        try:
            if self._reward.model:
                rewards = self._scores(examples)
            elif asked:
                rewards = self._reward.of(asked, replies)
        except UserError as error:
            failure = str(error)
        if failure := next(filter(None, self._ranks.gather(failure)), None):
            raise UserError(failure)
        return list(map(Rollout, examples, replies, rewards))

    def _generate(
        self, prompts: Sequence[tuple[object, Prompt]], count: int, model: "ZeroModel"
    ) -> tuple[list[Example], list[Reply]]:
        """The engine lasts only this long, so that its memory is free for the update."""
        plan, length = self._plan, self._plan.train.reply_tokens
        trained = {name: own.to("cpu", self._dtype) for name, own in model.masters()}
        if not prompts:
            return [], []
        options = EngineOptions(
            device="cuda" if self._execution.gpu else "cpu",
            threads=torch.get_num_threads(),
            adapters={_TRAINED: ""},
            kv_tokens=sum(len(prompt.ids) + count * (length + 64) for _, prompt in prompts),
        )
        vocabulary = min(self._tokenizer.vocab_size, plan.model.vocab_size)
        scale = plan.lora.alpha / plan.lora.rank if plan.lora else 0
        factors = {
            name: LowRank(down, scale * up) for name, (down, up) in factors_in(trained).items()
        }
        weights = self._frozen or {n: own for n, own in trained.items() if "value_head" not in n}
        engine = engine_over(
            plan.model, weights, factors, options, vocabulary, frozenset(plan.stop_tokens)
        )
        answers = []
        for key, prompt in prompts:
            seed = int(fingerprint(plan.train.seed, key), 16)
            params = SamplingParams(max_tokens=length, n=count, seed=seed, adapter=_TRAINED)
            for request in engine.requests(prompt.ids.tolist(), params):
                answers.append(Answer.of(request, self._tokenizer, bool(prompt.question.tools)))
        replies, examples = Asker.finish(engine, answers), []
        for request in (answer.request for answer in answers if answer.request):
            ids = np.array(request.tokens, np.int64)
            examples.append(Example(ids, np.arange(len(ids)) >= request.prompt_length))
        return examples, replies

    def _scores(self, examples: Sequence[Example]) -> list[float]:
        room = self._execution.micro_batch * self._plan.train.sequence_length
        parts = split_by_room([[example] for example in examples], room)
        batches = (weave([examples[number] for number in part]) for part in parts)
        readings = (Reading.of(self._reward_model, b, self._ranks.device) for b in batches)
        return [score for reading in readings for score in reading.scores().tolist()]

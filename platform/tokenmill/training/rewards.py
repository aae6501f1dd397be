"""What `train.reward` names: a reward model, a Python function, or the prompts' own scorer."""

import functools
import math
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from tokenmill.artifacts import fingerprint
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.manifest import CheckpointManifest
from tokenmill.data.decoding import read_text
from tokenmill.errors import UserError
from tokenmill.evaluation.questions import Asked
from tokenmill.evaluation.subject import Reply
from tokenmill.evaluation.tasks import KINDS
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.config import reward_kind
from tokenmill.training.prompts import Prompt


@dataclass(frozen=True)
class Reward:
    fingerprint: str
    model: str | None = None
    function: tuple[str, str, str] | None = None  # its file, name and source, which workers get

    @staticmethod
    def named(name: str | None, tokenizer: Tokenizer | None) -> "Reward":
        if name is None:
            raise UserError("train.reward: required. Give a reward model, FILE.py:NAME or eval")
        if (kind := reward_kind(name)) == "scorer":
            return Reward(name)
        if kind == "function":
            path, _, function = name.rpartition(".py")
            if not (file := Location.of(f"{path}.py")).exists():
                raise UserError(f"train.reward: there is no {file}")
            found = str(file), function[1:] or "reward", read_text(file)
            _load(*found)
            return Reward(fingerprint(found[1:]), function=found)
        model = ModelFolder.open(name)
        manifest = CheckpointManifest.find(model.location)
        if not manifest or manifest.config["train"]["objective"] != "reward":
            raise UserError(f"train.reward: {name} was not trained with train.objective=reward")
        own, tokenizer = model.tokenizer, tokenizer or model.tokenizer
        if not own.same_ids_as(tokenizer) or own.chat_template != tokenizer.chat_template:
            raise UserError(f"train.reward: {name} needs the tokenizer and template of model.init")
        return Reward(model.fingerprint(), model.source)

    def of(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[float]:
        """Unless it is a model."""
        if self.function:
            return _call(self.function, prompts, replies)
        rewards = [0.0] * len(prompts)
        for kind in {prompt.kind for prompt in prompts}:
            own = [number for number, prompt in enumerate(prompts) if prompt.kind == kind]
            asked = [prompts[n].question for n in own], [replies[n] for n in own]
            grades = cast(Asked, KINDS[kind]).grade_all(*asked, None)
            for number, grade in zip(own, grades, strict=True):
                rewards[number] = float(grade["correct"])
        return rewards


@functools.cache
def _load(file: str, name: str, source: str) -> Callable[..., Any]:
    module = sys.modules["tokenmill_reward"] = types.ModuleType("tokenmill_reward")
    module.__file__ = file
    sys.path.append(Location.of(file).parent.path)
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise UserError(f"train.reward: {file} cannot be run: {error!r}") from None
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"train.reward: {file} has no function {name}")
    return function


def _call(
    function: tuple[str, str, str], prompts: Sequence[Prompt], replies: Sequence[Reply]
) -> list[float]:
    """With the arguments that TRL gives its reward functions."""
    names = dict.fromkeys(name for prompt in prompts for name in prompt.fields)
    arguments: dict[str, list[Any]] = {n: [p.fields.get(n) for p in prompts] for n in names}
    arguments["prompts"] = [[dict(vars(m)) for m in p.question.messages] for p in prompts]
    arguments["completions"] = [
        [{"role": "assistant", "content": reply.text} | _calls(reply)] for reply in replies
    ]
    where = f"the reward function {function[1]} in {function[0]}"
    try:
        rewards = [float(reward) for reward in _load(*function)(**arguments)]
    except Exception as error:
        raise UserError(f"{where} failed, or gave no list of numbers: {error!r}") from None
    if len(rewards) != len(replies) or not all(map(math.isfinite, rewards)):
        raise UserError(f"{where} must give a finite number for each of the completions")
    return rewards


def _calls(reply: Reply) -> dict[str, Any]:
    calls = [{"type": "function", "function": call} for call in reply.calls]
    return {"tool_calls": calls} if calls else {}

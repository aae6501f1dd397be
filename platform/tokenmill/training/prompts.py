"""The prompts of a run that learns from its own replies. Unlike shards, they keep their fields."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenmill.artifacts import fingerprint
from tokenmill.data.holdout import rank_of
from tokenmill.data.tokenizing import stable_renderer
from tokenmill.errors import UserError
from tokenmill.evaluation.questions import Asked, Question
from tokenmill.evaluation.settings import KindName, Settings
from tokenmill.evaluation.tasks import Task, read_tasks
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.config import DataSection

log = logging.getLogger(__name__)

_NOT_FOR_REWARDS = ("text", "choice", "cloze", "needle", "rubric")


class Prompt(NamedTuple):
    ids: np.ndarray
    kind: KindName
    question: Question
    fields: dict[str, Any]


@dataclass(frozen=True)
class Prompts:
    train: list[Prompt]
    validation: list[Prompt]
    files: list[str]
    fingerprint: str
    tokenizer_files: dict[str, bytes]

    @staticmethod
    def read(section: DataSection, tokenizer: Tokenizer, graded: bool, room: int) -> "Prompts":
        """They are held out as chats and pairs are, so one that SFT never saw stays unseen."""
        if not section.inputs:
            raise UserError("data.inputs: required. Name files of prompts, which need no shards")
        if others := section.model_fields_set - {"inputs", "encoding", "validation_fraction"}:
            raise UserError(f"data.{min(others)} is for shards, and prompts need none: remove it")
        settings = Settings(kind=None if graded else "replies", encoding=section.encoding)
        tasks = read_tasks(section.inputs, settings)
        every = [prompt for task in tasks for prompt in _prompts(task, tokenizer, graded)]
        prompts = [prompt for prompt in every if len(prompt.ids) <= room]
        if len(prompts) < len(every):
            log.warning("Leaving out %d prompts of over %d tokens", len(every) - len(prompts), room)
        ranked = [(rank_of(prompt.ids) < section.validation_fraction, prompt) for prompt in prompts]
        train, held = ([p for is_held, p in ranked if is_held == side] for side in (False, True))
        if not train:
            raise UserError("no prompt is left to train on: see train.reply_tokens and data.inputs")
        contents = [(prompt.ids.tolist(), repr(prompt.fields)) for prompt in train]
        return Prompts(
            train, held, [task.file for task in tasks], fingerprint(contents), tokenizer.files
        )

    def __str__(self) -> str:
        return ", ".join(self.files)

    def load_tokenizer(self) -> Tokenizer:
        return Tokenizer(self.tokenizer_files)

    def as_config(self) -> dict[str, Any]:
        return {"inputs": self.files}

    def origins(self) -> list[dict[str, Any]]:
        return [{"files": self.files, "documents": len(self.train) + len(self.validation)}]


def _prompts(task: Task, tokenizer: Tokenizer, graded: bool) -> Sequence[Prompt]:
    kind, renderer = task.kind, stable_renderer(tokenizer)
    if graded and (
        task.kind_name in _NOT_FOR_REWARDS or any(q.expected is None for q in task.items)
    ):
        raise UserError(
            f"{task.file} is a task of the kind {task.kind_name}, which gives a reply no reward of "
            "its own: give each row an answer, rules, a schema, tool calls or tests"
        )
    assert isinstance(kind, Asked)
    kind.check(has_judge=False)
    prompts = []
    for question, fields in zip(task.items, task.fields, strict=True):
        ask = kind.ask(question, [], True, 1)
        assert not isinstance(ask.prompt, str)
        ids = np.array(renderer.encode(ask.prompt, True, ask.tools).ids, np.uint32)
        prompts.append(Prompt(ids, task.kind_name, question, fields))
    return prompts

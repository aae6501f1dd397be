"""A model in our own engine, as the subject of an evaluation."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.lineage import lineage
from tokenmill.engine.engine import Engine
from tokenmill.engine.loading import check_loadable, load_engine, release_memory
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.relay import Endings
from tokenmill.engine.request import Score
from tokenmill.errors import UserError
from tokenmill.evaluation.asking import Asker
from tokenmill.evaluation.subject import Advance, Ask, Likelihood, Reply

_AT_ONCE = 1024  # items, so that memory does not grow with the file
# More would only cache rows that are done, and leave no room for a judge.
_ENOUGH_KV_TOKENS = {"cpu": 1 << 15, "cuda": 1 << 17}


class LocalSubject:
    def __init__(self, name: str, options: EngineOptions) -> None:
        self.model, self._options = ModelFolder.open(name), options
        check_loadable(self.model, options)
        self._tokenizer, self.name = self.model.tokenizer, self.model.source
        self.identity = self.model.fingerprint()
        self.protocol: dict[str, Any] = options.model_dump(include={"quantize", "kv_dtype"})
        # Our own tokenizers have a template from the start, which pretraining never teaches.
        runs = [checkpoint.manifest.config for checkpoint in lineage(self.model.location)]
        is_base = bool(runs) and runs[-1]["model"]["init"] is None
        is_base &= all(run["train"]["objective"] == "pretrain" for run in runs)
        self.is_assistant = self._tokenizer.chat_template is not None and not is_base

    def likelihoods(
        self, groups: Sequence[tuple[str, Sequence[str]]], greedy: bool, advance: Advance
    ) -> list[list[Likelihood]]:
        likelihoods = []
        for part in _parts(groups):
            fitted = [self._fit(*self._split(*group)) for group in part]
            scored = self._score([endings for endings, _ in fitted], int(greedy), advance)
            for endings, (_, was_cut) in zip(scored, fitted, strict=True):
                likelihoods.append([_summed(scores, was_cut) for scores in endings])
        return likelihoods

    def read(
        self, documents: Sequence[Sequence[str]], window: int, advance: Advance
    ) -> tuple[list[Likelihood], str]:
        window, likelihoods = min(window, self._engine.max_length - 1), []
        for part in _parts(documents):
            windows: list[Endings] = []
            counts: list[int] = []  # of each passage's tokens
            for passages in part:
                encoding = self._tokenizer.encode_literal("".join(passages))
                windows += _windows(self._tokenizer.as_prompt([]), encoding.ids, window)
                starts = [start for start, _ in encoding.offsets]
                bounds = np.searchsorted(starts, np.cumsum([0, *map(len, passages[:-1])]))
                counts += np.diff(bounds, append=len(starts)).tolist()
            share = len(counts) / len(windows)
            scored = self._score(windows, 0, functools.partial(_scaled, advance, share))
            scores = (score for (own,) in scored for score in own)
            likelihoods += [_summed(list(itertools.islice(scores, count))) for count in counts]
        return likelihoods, f"disjoint windows of {window} tokens, the last with a full context"

    def replies(self, asks: Sequence[Ask], advance: Advance) -> list[Reply]:
        replies = []
        for part in _parts(asks):
            answers = [self._asker.begin(self._engine, ask) for ask in part]
            replies += Asker.finish(self._engine, answers, advance)
        return replies

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode_literal(text))

    @functools.cached_property
    def _engine(self) -> Engine:
        import torch

        device = "cuda" if self._options.uses_gpu(torch.cuda.device_count()) else "cpu"
        release_memory()
        enough = max(_ENOUGH_KV_TOKENS[device], self.model.config.context)
        return load_engine(self.model, self._options, enough_tokens=enough)

    @functools.cached_property
    def _asker(self) -> Asker:
        return Asker(self.model)

    def _split(self, context: str, endings: Sequence[str]) -> Endings:
        """As lm-eval does: spaces at the join go with the ending, which is tokenized in place."""

        def encode(text: str) -> list[int]:
            return self._tokenizer.encode_literal(text).ids

        own, tails = encode(context.rstrip()), []
        for ending in endings:
            # An ending may merge wholly into the context's last token.
            tails.append(encode(context + ending)[len(own) :] or encode(ending))
        return self._tokenizer.as_prompt(own), tails

    def _fit(
        self, context: Sequence[int], endings: Sequence[Sequence[int]]
    ) -> tuple[Endings, bool]:
        room = self._engine.max_length - max(map(len, endings))
        if room < 1:
            raise UserError(
                f"an answer is longer than the {self._engine.max_length} tokens that fit"
            )
        return (context[-room:], endings), len(context) > room

    def _score(
        self, groups: Sequence[Endings], alternatives: int, advance: Advance
    ) -> list[list[list[Score]]]:
        scored = {}
        for number, scores in self._engine.score_endings(groups, alternatives):
            scored[number] = scores
            advance(1)
        return [scored[number] for number in range(len(groups))]


def _parts(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    return (items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE))


def _scaled(advance: Advance, share: float, count: float) -> None:
    advance(share * count)


def _windows(opening: list[int], ids: list[int], window: int) -> Iterator[Endings]:
    tokens = opening + ids
    for start in range(len(opening), len(tokens), window):
        end = min(start + window, len(tokens))
        yield tokens[max(end - window - 1, 0) : start], [tokens[start:end]]


def _summed(scores: Sequence[Score], too_long: bool = False) -> Likelihood:
    is_greedy = all(score.best and score.best[0][0] == score.token for score in scores)
    return Likelihood(sum(score.logprob for score in scores), len(scores), is_greedy, too_long)

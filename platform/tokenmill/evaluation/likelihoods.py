"""Tasks that are scored by the probabilities of given text."""

import itertools
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from tokenmill.data.fields import NAMES
from tokenmill.data.records import BadRow
from tokenmill.evaluation.fields import Fields, as_text, as_texts, first_of, nested
from tokenmill.evaluation.kind import Kind, Scored, Sitting
from tokenmill.evaluation.statistics import Metric, bits, perplexity
from tokenmill.evaluation.subject import Likelihood

CHOICES = ("choices", "options", "endings")
_PASSAGE = re.compile(r".{1000,2000}?(?<=\S)(?=\s)|.{1,2000}", re.S)
_JOINING = "a space joins them, unless either has white space there"


class Passage(NamedTuple):
    text: str
    first: bool  # of its document


class Text(Kind[Passage]):
    """Passages are cut by characters, so that models with other tokenizers get the same rows."""

    metrics: ClassVar = {
        "bits_per_byte": Metric("logprob", "bytes", bits),
        "perplexity": Metric("logprob", "tokens", perplexity),
    }

    def read(self, fields: Fields) -> Iterator[Passage]:
        text = as_text(first_of(fields, *NAMES["text"]), "text")
        return (Passage(found[0], not found.start()) for found in _PASSAGE.finditer(text))

    def text_of(self, item: Passage) -> str:
        return item.text

    def score(self, items: Sequence[Passage], shots: Sequence[Passage], sitting: Sitting) -> Scored:
        starts = [number for number, item in enumerate(items) if item.first]
        spans = itertools.pairwise([*starts, len(items)])
        documents = [[item.text for item in items[start:end]] for start, end in spans]
        scores, context = sitting.subject.read(documents, sitting.settings.window, sitting.advance)
        rows = [
            {"logprob": score.logprob, "tokens": score.tokens, "bytes": len(item.text.encode())}
            for item, score in zip(items, scores, strict=True)
        ]
        return Scored(rows, {"context": context})


class Options(NamedTuple):
    context: str
    endings: list[str]
    right: int = 0

    def joined(self, ending: str) -> str:
        is_apart = not self.context or self.context[-1].isspace() or ending[:1].isspace()
        return ending if is_apart else f" {ending}"


class _OfEndings(Kind[Options]):
    takes_shots = True

    def text_of(self, item: Options) -> str:
        return item.context + item.joined(item.endings[item.right])

    def _likelihoods(
        self, items: Sequence[Options], shots: Sequence[Options], sitting: Sitting, greedy: bool
    ) -> list[list[Likelihood]]:
        examples = "".join(f"{self.text_of(shot)}\n\n" for shot in shots)
        groups = [(examples + item.context, [*map(item.joined, item.endings)]) for item in items]
        return sitting.subject.likelihoods(groups, greedy, sitting.advance)


class Choice(_OfEndings):
    metrics: ClassVar = {
        "accuracy": Metric("correct"),
        "normalized_accuracy": Metric("correct_by_character"),
    }

    def read(self, fields: Fields) -> Iterator[Options]:
        choices, labels = nested(first_of(fields, *CHOICES)), None
        if isinstance(choices, dict) and "text" in choices:
            choices, labels = choices["text"], as_texts(choices.get("label", []), "label")
        elif isinstance(choices, dict):
            choices, labels = list(choices.values()), list(choices)
        endings = as_texts(choices, "choice")
        if len(endings) < 2 or not all(map(str.strip, endings)):
            raise BadRow("its choices must be a JSON list of two or more texts, none of them empty")
        context = as_text(
            first_of(fields, "query", "prompt", "context", "ctx", default=""), "query"
        )
        if "question" in fields or not context:
            question = as_text(first_of(fields, "question", "query"), "question")
            context = f"{context}\nQuestion: {question}\nAnswer:".lstrip("\n")
        gold = first_of(fields, "gold", "answer", "label", "target", "answerkey", "answer_index")
        yield Options(context, endings, _index_of(gold, endings, labels))

    def score(self, items: Sequence[Options], shots: Sequence[Options], sitting: Sitting) -> Scored:
        rows = []
        for item, scores in zip(
            items, self._likelihoods(items, shots, sitting, False), strict=True
        ):
            logprobs = [score.logprob for score in scores]
            by_character = [p / len(text) for p, text in zip(logprobs, item.endings, strict=True)]
            rows.append(
                {
                    "logprobs": logprobs,
                    "gold": item.right,
                    "correct": logprobs.index(max(logprobs)) == item.right,
                    "correct_by_character": by_character.index(max(by_character)) == item.right,
                    "too_long": scores[0].too_long,
                }
            )
        return Scored(rows, {"method": f"the likeliest choice after the query; {_JOINING}"})


class Cloze(_OfEndings):
    metrics: ClassVar = {
        "accuracy": Metric("correct"),
        "perplexity": Metric("logprob", None, perplexity),
    }

    def read(self, fields: Fields) -> Iterator[Options]:
        if "text" in fields and "context" not in fields:
            context, _, word = as_text(fields["text"], "text").rstrip().rpartition(" ")
        else:
            context = as_text(first_of(fields, "context", "prompt"), "context")
            word = as_text(first_of(fields, "continuation", "target", "answer"), "continuation")
        if not word.strip():
            raise BadRow("its continuation is empty")
        yield Options(context, [word])

    def score(self, items: Sequence[Options], shots: Sequence[Options], sitting: Sitting) -> Scored:
        rows = [
            {"logprob": score.logprob, "correct": score.is_greedy, "too_long": score.too_long}
            for (score,) in self._likelihoods(items, shots, sitting, True)
        ]
        method = f"each token of the target must be the likeliest after the context; {_JOINING}"
        return Scored(rows, {"method": method, "perplexity": "for each target, not each token"})


def _index_of(gold: Any, endings: list[str], labels: list[str] | None) -> int:
    """It is an index from 0, a label or letter, or the choice itself."""
    text, indexes = as_text(gold, "gold").strip(), [str(n) for n in range(len(endings))]
    if labels and text in labels[: len(endings)]:
        return labels.index(text)
    namings = [indexes]
    if type(gold) is not int:
        namings += [[*string.ascii_uppercase[: len(endings)]], [*map(str.strip, endings)]]
    meanings = {names.index(text) for names in namings if text in names}
    if len(meanings) > 1:
        raise BadRow(f"its gold {text} could name two choices: give an index, as a JSON number")
    if not meanings:
        raise BadRow(f"its gold {text[:40]} is no choice, letter, or index from 0 to {indexes[-1]}")
    return meanings.pop()

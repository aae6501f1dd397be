"""Drafts answers, has them critiqued and revised, and ranks each draft against its revision."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokenmill.errors import UserError
from tokenmill.evaluation.judging import as_conversation, ask_judge, verdict_in
from tokenmill.evaluation.questions import Question
from tokenmill.evaluation.subject import Ask, Reply, Subject
from tokenmill.text.messages import Message

Outcome = Literal["revision", "draft", "undecided", "unchanged", "unfinished"]

_CRITIQUE = "Critique your last answer by this principle, in a few sentences: {principle}"
_REVISE = (
    "Rewrite that answer so that it keeps the principle and meets the critique. "
    "Give only the new answer, as a reply to the original message."
)
_RANK = """Which answer keeps this principle better? {principle}

<conversation>
{conversation}
</conversation>

<answer number="1">
{first}
</answer>

<answer number="2">
{second}
</answer>

Reply with one digit, 1 or 2."""
_PLACES = ("1", "2")


class Review(NamedTuple):
    principle: str
    draft: str
    critique: str
    revision: str
    outcome: Outcome  # the better answer, or why neither is


@dataclass(frozen=True)
class Reviewer:
    author: Subject
    critic: Subject
    principles: Sequence[str]
    max_tokens: int
    seed: int

    def __post_init__(self) -> None:
        for subject in (self.author, self.critic):
            if not subject.is_assistant:
                raise UserError(f"{subject.name} is a base model: feedback needs one that can chat")

    def review(self, numbered: Sequence[tuple[int, Question]]) -> list[Review]:
        """A question's number picks its principle and seeds its draft."""
        chances = [random.Random(f"{self.seed}/{number}") for number, _ in numbered]
        chats = [list(question.messages) for _, question in numbered]
        principles = [chance.choice(self.principles) for chance in chances]
        seeds = [chance.getrandbits(31) for chance in chances]
        asks = [
            Ask(c, self.max_tokens, temperature=0.7, seed=s)
            for c, s in zip(chats, seeds, strict=True)
        ]
        drafts = self.author.replies(asks, bool)
        talks = _continued(chats, drafts, [_CRITIQUE.format(principle=own) for own in principles])
        critiques = self._ask_critic(talks)
        revisions = self._ask_critic(_continued(talks, critiques, [_REVISE] * len(talks)))
        outcomes = self._rank(chats, principles, drafts, revisions)
        texts = ([reply.text.strip() for reply in own] for own in (drafts, critiques, revisions))
        return [Review(*parts) for parts in zip(principles, *texts, outcomes, strict=True)]

    def _ask_critic(self, chats: Sequence[Sequence[Message]]) -> list[Reply]:
        return self.critic.replies([Ask(chat, self.max_tokens) for chat in chats], bool)

    def _rank(
        self,
        chats: Sequence[Sequence[Message]],
        principles: Sequence[str],
        drafts: Sequence[Reply],
        revisions: Sequence[Reply],
    ) -> list[Outcome]:
        """Judges favour a place, so each pair is shown in both orders, and the two must agree."""
        outcomes: list[Outcome | None] = []
        asks = []
        for chat, principle, *pair in zip(chats, principles, drafts, revisions, strict=True):
            draft, revision = (reply.text.strip() if reply.stopped else "" for reply in pair)
            outcomes.append(_unranked(draft, revision))
            for first, second in [] if outcomes[-1] else [(draft, revision), (revision, draft)]:
                shown = {"conversation": as_conversation(chat), "first": first, "second": second}
                asks.append(
                    ask_judge(self.critic, _RANK.format(principle=principle, **shown), _PLACES)
                )
        verdicts = (verdict_in(reply, _PLACES) for reply in self.critic.replies(asks, bool))
        winners: dict[object, Outcome] = {("1", "2"): "draft", ("2", "1"): "revision"}
        return [
            own or winners.get((next(verdicts), next(verdicts)), "undecided") for own in outcomes
        ]


def _unranked(draft: str, revision: str) -> Outcome | None:
    """Why there is nothing to rank, if there is not."""
    if not (draft and revision):
        return "unfinished"
    return "unchanged" if draft == revision else None


def _continued(
    chats: Sequence[Sequence[Message]], replies: Sequence[Reply], requests: Sequence[str]
) -> list[list[Message]]:
    return [
        [*chat, Message("assistant", reply.text.strip()), Message("user", request)]
        for chat, reply, request in zip(chats, replies, requests, strict=True)
    ]

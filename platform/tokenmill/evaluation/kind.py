"""What each kind of task provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from tokenmill.evaluation.fields import Fields
from tokenmill.evaluation.settings import Settings
from tokenmill.evaluation.statistics import Metric
from tokenmill.evaluation.subject import Advance, Subject

Item = TypeVar("Item")


@dataclass(frozen=True)
class Sitting:
    subject: Subject
    settings: Settings
    advance: Advance
    judge: Subject | None = None


class Scored(NamedTuple):
    rows: list[dict[str, Any]]  # one for each item
    protocol: dict[str, Any]


class Kind(ABC, Generic[Item]):
    # The first that a task has is its headline, by which models are compared.
    metrics: ClassVar[dict[str, Metric]]
    takes_shots: ClassVar[bool] = False

    @abstractmethod
    def read(self, fields: Fields) -> Iterator[Item]:
        """The items of one row. Raises BadRow."""

    @abstractmethod
    def text_of(self, item: Item) -> str:
        """What must not have been trained on."""

    @abstractmethod
    def score(self, items: Sequence[Item], shots: Sequence[Item], sitting: Sitting) -> Scored: ...

    def check(self, has_judge: bool) -> None:
        """Raises if something that scoring needs is missing."""

"""Accounts for every row of the inputs."""

from collections import Counter
from dataclasses import dataclass, field

from pydantic import BaseModel

from tokenmill.data.records import Problem
from tokenmill.errors import UserError

SHOWN_PROBLEMS = 10


class Losses(BaseModel):
    """What a build left out or cut short."""

    empty_documents: int = 0
    skipped_rows: int = 0
    title_lines: int = 0
    exact_duplicates: int = 0
    near_duplicates: int = 0
    overlapping_documents: int = 0
    removed_passages: int = 0
    identical_pairs: int = 0
    truncated_documents: int = 0
    overlong_prompts: int = 0


@dataclass
class Tally:
    skip_bad_rows: bool
    counts: Counter[str] = field(default_factory=Counter)
    shapes: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)

    def bad_row(self, problem: Problem) -> None:
        if not self.skip_bad_rows:
            raise UserError(f"{problem}. To leave out such rows, add --skip-bad-rows")
        self.counts["skipped_rows"] += 1
        if len(self.problems) < SHOWN_PROBLEMS:
            self.problems.append(problem)

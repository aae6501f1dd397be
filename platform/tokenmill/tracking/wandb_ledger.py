"""A run's wandb id, and how much of the run wandb has been given."""

import uuid
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from tokenmill.storage import Location

WANDB, _LEDGER = "wandb", "ledger.json"


class Sent(BaseModel):
    step: int = 0
    checkpoint: int = 0  # the newest one's step
    evaluations: dict[str, str] = Field(default_factory=dict)  # as `evaluation_stamps` gives them


class Ledger(BaseModel):
    # Not from the folder's name: a new run in the place of a deleted one is another run.
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    sent: dict[str, Sent] = Field(default_factory=dict)  # by mode and project

    @classmethod
    def read(cls, run: Location) -> Self:
        file = run / WANDB / _LEDGER
        try:
            return cls.model_validate_json(file.read()) if file.exists() else cls()
        except ValidationError:
            return cls()

    def write(self, run: Location) -> None:
        (run / WANDB / _LEDGER).write_json(self.model_dump())

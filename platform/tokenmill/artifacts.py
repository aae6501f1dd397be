"""Manifests. A tokenizer, shard set or checkpoint is complete once its manifest is written."""

import hashlib
import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from tokenmill.errors import DamagedFile, UserError, describe_invalid
from tokenmill.storage import Location

MANIFEST = "tokenmill.json"
_CLAIM = ".tokenmill-unfinished"


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    KIND: ClassVar[str]
    FORMAT: ClassVar[int]

    @classmethod
    def find(cls, folder: Location) -> Self | None:
        file = folder / MANIFEST
        if not folder.is_folder() or not file.exists():
            return None
        fields = file.read_json()
        if fields.get("kind") != cls.KIND:
            return None
        if fields.get("format") != cls.FORMAT:
            raise UserError(
                f"{folder} has {cls.KIND} format {fields.get('format')} and this release reads "
                f"format {cls.FORMAT}: upgrade tokenmill"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise DamagedFile(f"{file} is damaged: {describe_invalid(error.errors())}") from None

    @classmethod
    def claim(cls, folder: Location) -> None:
        """Takes `folder` for output, unless it holds files that a like job did not write."""
        if cls.find(folder):
            return
        occupied = folder.listing() if folder.is_folder() else folder.exists()
        if occupied and not (folder.is_folder() and (folder / _CLAIM).exists()):
            raise UserError(f"{folder} already holds other files: choose a new or empty folder")
        (folder / _CLAIM).write(b"")

    def write(self, folder: Location) -> None:
        header = {"kind": self.KIND, "format": self.FORMAT}
        (folder / MANIFEST).write_json(header | self.model_dump(mode="json"))
        (folder / _CLAIM).delete()

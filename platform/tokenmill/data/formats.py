"""What a file's name says about its contents."""

import os
from typing import Literal, NamedTuple

from tokenmill.errors import UserError
from tokenmill.storage import Location

Layout = Literal["text", "json", "table", "parquet", "arrow"]

LAYOUTS: dict[str, Layout] = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_NOT_READ = {".xlsx", ".xls", ".xz", ".zip", ".7z", ".tar", ".tgz", ".pdf", ".docx", ".epub"}


class Format(NamedTuple):
    suffix: str
    compression: str | None

    @staticmethod
    def of(path: str) -> "Format":
        stem, suffix = os.path.splitext(path.lower())
        if compression := _COMPRESSIONS.get(suffix):
            suffix = os.path.splitext(stem)[1]
        return Format(suffix, compression)

    @property
    def layout(self) -> Layout:
        return LAYOUTS.get(self.suffix, "text")


def check_readable(file: Location) -> None:
    if (suffix := Format.of(file.path).suffix) in _NOT_READ:
        raise UserError(
            f"{file}: {suffix} files cannot be read: unpack it, or save it as text, CSV or JSON"
        )

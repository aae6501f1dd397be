"""Reads users' files into documents."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import charset_normalizer
from pydantic import BaseModel, ConfigDict, ValidationError

from tokenmill.errors import UserError, describe_invalid
from tokenmill.storage import Location
from tokenmill.text.chat import Message

# Left to choose among all code pages, the library takes Latin-1 books for Central European.
_OTHER_ENCODINGS = ["utf_16", "utf_32", "cp1252"]
_NOT_TEXT = {
    *(".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx"),
    *(".gz", ".zst", ".bz2", ".xz", ".zip", ".tar", ".pdf", ".docx", ".epub"),
}


@dataclass(frozen=True)
class Document:
    origin: str  # the file, and the line if it holds several
    content: str | list[Message]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(message.content for message in self.content)


class _Row(BaseModel):
    model_config = ConfigDict(extra="allow")

    text: str | None = None
    messages: list[Message] | None = None


def read_text(file: Location) -> str:
    """Without a byte-order mark, and with \\n for every line end."""
    data, text = file.read(), None
    try:
        # Not left to the library, which takes one valid UTF-8 file in 25 for Windows-1252.
        text = data.decode()
    except UnicodeDecodeError:
        if match := charset_normalizer.from_bytes(data, cp_isolation=_OTHER_ENCODINGS).best():
            text = str(match)
    if text is None:
        raise UserError(f"{file} is not UTF-8, UTF-16 or Windows-1252 text: save it as UTF-8")
    if "\0" in text:
        raise UserError(f"{file} holds NUL characters: remove them, or save it as UTF-8 text")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_documents(file: Location) -> Iterator[Document]:
    """A JSON Lines file holds a document on each line. Any other text file is one document."""
    suffix = os.path.splitext(file.name)[1].lower()
    if suffix in _NOT_TEXT:
        raise UserError(f"{file}: {suffix} files cannot be read: convert it to .txt or .jsonl")
    if suffix not in (".jsonl", ".ndjson"):
        yield Document(str(file), read_text(file))
        return
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        if line.strip():
            yield _parse_row(line, f"{file}, line {number}")


def _parse_row(line: str, origin: str) -> Document:
    try:
        row = _Row.model_validate_json(line)
    except ValidationError as error:
        problem = describe_invalid(error.errors()).replace("at line 1 column", "at column")
        raise UserError(f"{origin}: {problem}. Each line must be one JSON object") from None
    if row.messages is not None and row.text is None:
        return Document(origin, row.messages)
    if row.text is not None and row.messages is None:
        return Document(origin, row.text)
    fields = ", ".join(sorted(row.model_fields_set)) or "no fields"
    raise UserError(f"{origin}: a row needs either `text` or `messages`; this one has {fields}")

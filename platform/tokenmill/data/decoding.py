"""Opens users' files as text, in which every line ends with \\n."""

import codecs
import io
from dataclasses import dataclass
from typing import TextIO

import pyarrow as pa

from tokenmill.data.formats import Format
from tokenmill.data.records import Place
from tokenmill.errors import UserError
from tokenmill.storage import Location

HEAD_BYTES = 4 << 20
# Left to choose among all code pages, the library takes Latin-1 books for Central European.
_OTHER_ENCODINGS = ["utf_16", "utf_32", "cp1252"]
_WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
NOT_TEXT = "it holds bytes that are not text: save it as UTF-8, or name its --encoding"


def open_bytes(file: Location) -> pa.NativeFile:
    compression = Format.of(file.path).compression
    return file.filesystem.open_input_stream(file.path, compression, buffer_size=1 << 20)


@dataclass(frozen=True)
class TextFile:
    """A byte that does not decode becomes a lone surrogate, so that its row can be named."""

    file: Location
    head: bytes
    encoding: str
    is_guess: bool

    @staticmethod
    def of(file: Location, encoding: str | None = None) -> "TextFile":
        with open_bytes(file) as stream:
            head = stream.read(HEAD_BYTES)
        found = _encoding(head, encoding)
        return TextFile(file, head, found, is_guess=found == "cp1252" and not encoding)

    def place(self, unit: str, offset: int = 0) -> Place:
        remark = ", taken for Windows-1252 (if it is not, name its --encoding)"
        return Place(self.file, unit, offset, remark if self.is_guess else "")

    @property
    def has_byte_newlines(self) -> bool:
        return self.encoding in ("utf-8", "cp1252")

    def start(self) -> str:
        """Enough to tell how the file is laid out."""
        text = self._decoded(io.BytesIO(self.head)).read(1 << 20)
        if "\0" in text:
            raise UserError(f"{self.file} holds NUL characters: remove them, or save it as UTF-8")
        return text

    def open(self) -> TextIO:
        is_all = len(self.head) < HEAD_BYTES
        return self._decoded(io.BytesIO(self.head) if is_all else open_bytes(self.file))

    def open_range(self, start: int, end: int) -> TextIO:
        stream = self.file.open().get_stream(start, end - start)
        return self._decoded(pa.BufferedInputStream(stream, 1 << 20))

    def _decoded(self, stream: pa.NativeFile) -> TextIO:
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        return io.TextIOWrapper(stream, encoding, "surrogateescape")


def undecoded_at(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def read_text(file: Location) -> str:
    """All of a file."""
    source = TextFile.of(file)
    try:
        source.start()
        with source.open() as stream:
            text = stream.read()
    except UnicodeError:
        text = "\ud800"
    if undecoded_at(text) is not None:
        raise UserError(f"{file} is not UTF-8, UTF-16 or Windows-1252 text: save it as UTF-8")
    return text


def _encoding(head: bytes, named: str | None) -> str:
    """The library is asked last: it takes one valid UTF-8 file in 25 for Windows-1252, and
    would turn a UTF-8 file with a damaged byte into mojibake."""
    text, used = codecs.utf_8_decode(head, "ignore", len(head) < HEAD_BYTES)
    invalid = used - len(text.encode())
    # The name is for the files that need it, and a folder may hold others too.
    is_unicode = head.startswith(_WIDE_MARKS) or not (invalid or text.isascii())
    if named and not is_unicode:
        return named
    if not invalid or invalid <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    import charset_normalizer

    match = charset_normalizer.from_bytes(head, cp_isolation=_OTHER_ENCODINGS).best()
    return match.encoding if match else "utf-8"

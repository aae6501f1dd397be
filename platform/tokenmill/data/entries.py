"""The documents in some pieces of input, in the order and groups that every pass sees."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenmill.data.conversations import Pair
from tokenmill.data.documents import Document, DocumentParser, document_text
from tokenmill.data.options import ReadOptions
from tokenmill.data.pieces import Piece
from tokenmill.data.readers import read_records
from tokenmill.data.records import BadRow, LeftOut, Passage, Place, Problem
from tokenmill.data.tally import Tally

_GROUP_CHARACTERS = 2 << 20
_ENTRY_CHARACTERS = 64  # what holding one costs


class Entry(NamedTuple):
    place: Place
    number: int
    document: Document
    text: str

    def leave_out(self, reason: str, tally: Tally) -> None:
        """The rest of a long document may stay, so it still counts as one."""
        if isinstance(part := self.document, Passage) and not (part.first and part.last):
            tally.counts.update(removed_passages=1, documents=int(part.first))
        else:
            tally.counts[reason] += 1


def read_entries(pieces: Iterable[Piece], options: ReadOptions, tally: Tally) -> Iterator[Entry]:
    parser = DocumentParser(options)
    for piece in pieces:
        for place, number, value in read_records(piece, options):
            if isinstance(value, LeftOut):
                tally.counts[value.counted_as] += 1
                continue
            try:
                document, shape = parser.parse(value)
            except BadRow as error:
                tally.bad_row(Problem(place, number, str(error)))
                continue
            shape += place.remark
            if isinstance(value, dict) and value.get("labelled_by") == "model":
                tally.counts["model_labelled"] += 1
            if isinstance(document, Passage):
                tally.shapes[shape] += document.first
                if document.first and document.last and not document.text.strip():
                    tally.counts["empty_documents"] += 1
                    continue
            else:
                tally.shapes[shape] += 1
                if isinstance(document, Pair) and document.chosen == document.rejected:
                    tally.counts["identical_pairs"] += 1
                    continue
            yield Entry(place, number, document, document_text(document))


def in_groups(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Each is small, and of one kind."""
    group: list[Entry] = []
    size = 0
    for entry in entries:
        if group and (
            size >= _GROUP_CHARACTERS or type(entry.document) is not type(group[0].document)
        ):
            yield group
            group, size = [], 0
        group.append(entry)
        size += len(entry.text) + _ENTRY_CHARACTERS
    if group:
        yield group

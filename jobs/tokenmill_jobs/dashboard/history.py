"""Follows a run's `metrics.jsonl`, reading each byte once."""

import time
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from tokenmill.storage import Location
from tokenmill_jobs.dashboard.series import Series

LAST_STEP = np.iinfo(np.int32).max
SKIPPED_STEPS = "skipped_steps"
# These are large and are shown one at a time, so only their place in the file is kept.
BULKY = ("samples", "expert_load")

_CHUNK_BYTES = 16 << 20
_TAIL_BYTES = 1024


class History:
    def __init__(self, file: Location) -> None:
        self._file = file
        self._forget()

    def _forget(self) -> None:
        self.series: dict[str, Series] = defaultdict(Series)
        self.places: dict[str, dict[int, tuple[int, int]]] = {key: {} for key in BULKY}
        self.step = self.bad_lines = self._offset = 0
        self.share_read = 1.0
        self.stamp: tuple[int | None, int | None] = (None, None)  # of the file, when last read
        self._tail = b""

    def catch_up(self, deadline: float) -> None:
        """Reads what is new, or as much of it as fits before `deadline`."""
        info = self._file.info()
        if not info.is_file:
            self._forget()
        if (stamp := (info.size, info.mtime_ns)) == self.stamp and self.share_read == 1:
            return
        with self._file.open() as file:
            if self._was_rewritten(file):
                self._forget()
            self.share_read = 1.0
            while self._read_chunk(file):
                if time.monotonic() > deadline:
                    self.share_read = self._offset / (file.size() + 1)
                    break
        self.stamp = stamp

    def line(self, key: str, step: int) -> bytes | None:
        """The row of `step`, if it has the bulky `key` and is still where it was."""
        if place := self.places[key].get(step):
            with self._file.open() as file:
                if not self._was_rewritten(file):
                    return file.read_at(place[1] - place[0], place[0])
        return None

    def _was_rewritten(self, file: pa.NativeFile) -> bool:
        """A resumed run drops its last rows, and may have outgrown them before we look again. The
        new ones hold other timings."""
        size, start = len(self._tail), self._offset - len(self._tail)
        return file.size() < self._offset or (size > 0 and file.read_at(size, start) != self._tail)

    def _read_chunk(self, file: pa.NativeFile) -> bool:
        """Returns whether there is more."""
        if not (size := min(file.size() - self._offset, _CHUNK_BYTES)):
            return False
        chunk, is_full = file.read_at(size, self._offset), size == _CHUNK_BYTES
        # The last line may be half written. One that fills a chunk is no row of ours.
        if not (whole := chunk.rfind(b"\n") + 1 or is_full * size):
            return False
        ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + 1
        used = sum(
            self._add(table, bounds + self._offset)
            for table, bounds in _tables(pa.py_buffer(chunk), np.append(0, ends))
        )
        self.bad_lines += len(ends) - used
        self._offset += whole
        self._tail = chunk[max(whole - _TAIL_BYTES, 0) : whole]
        return is_full

    def _add(self, table: pa.Table, bounds: np.ndarray) -> int:
        """Returns how many rows it took: those whose step is past all before."""
        numbers = dict(_numbers(table))
        if (given := numbers.pop("step", None)) is None:
            return 0
        steps = np.where((given > 0) & (given <= LAST_STEP), given, 0).astype(np.int32)
        highest = np.maximum.accumulate(np.append(self.step, steps))
        taken, self.step = steps > highest[:-1], int(highest[-1])

        def rows_with(key: str) -> np.ndarray:
            present = key in table.column_names and _as_floats(table[key].is_valid()) == 1
            return np.flatnonzero(taken & present)

        for key, values in numbers.items():
            if (kept := taken & np.isfinite(values)).all():
                self.series[key].extend(steps, values)
            elif kept.any():
                self.series[key].extend(steps[kept], values[kept])
        if len(rows := rows_with("skipped")):
            skipped = self.series[SKIPPED_STEPS]
            skipped.extend(steps[rows], len(skipped) + 1 + np.arange(len(rows)))
        for key, places in self.places.items():
            places |= {int(steps[r]): (int(bounds[r]), int(bounds[r + 1])) for r in rows_with(key)}
        return int(taken.sum())


def _tables(text: pa.Buffer, bounds: np.ndarray) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """The lines between `bounds`, one row each. Arrow refuses them all for one bad line, or for a
    key whose type changes, so then each half is tried alone."""
    if not (lines := len(bounds) - 1):
        return
    try:
        table = arrow_json.read_json(pa.BufferReader(text[bounds[0] : bounds[-1]]))
    except pa.ArrowException:
        table = None
    if table is not None and table.num_rows == lines:
        yield table, bounds
    elif lines > 1:
        yield from _tables(text, bounds[: lines // 2 + 1])
        yield from _tables(text, bounds[lines // 2 :])


def _numbers(table: pa.Table) -> Iterator[tuple[str, np.ndarray]]:
    """Each numeric column, with NaN for what is missing. Nested keys are joined by dots."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    for key, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            yield key, _as_floats(column)


def _as_floats(column: pa.ChunkedArray) -> np.ndarray:
    """From the buffers, because `to_numpy` imports pandas, which would delay the first chart."""
    array = column.cast(pa.float64(), safe=False).combine_chunks()
    values = np.frombuffer(array.buffers()[1], float, len(array), 8 * array.offset)
    return np.where(_as_floats(column.is_valid()), values, np.nan) if array.null_count else values

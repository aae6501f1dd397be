"""Writes a stream of tensors as bounded safetensors files, which the ranks take turns to hold."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tokenmill.storage import Location

FILE_BYTES = 1 << 30


@dataclass
class TensorFiles:
    """Every rank adds the same tensors. `staged` lists this rank's files, still to be published."""

    folder: Location
    stem: str
    turns: Iterator[bool]  # whether the next file is this rank's
    staged: dict[Location, Path] = field(default_factory=dict)
    error: str | None = None  # kept, not raised: the other ranks are waiting for the next tensor

    def __post_init__(self) -> None:
        self._weight_map: dict[str, str] = {}
        self._files = self._total_bytes = 0
        self._begin_file()

    def add(self, name: str, tensor: Tensor) -> None:
        if self._names and self._bytes + tensor.nbytes > FILE_BYTES:
            self._end_file(only=False)
            self._begin_file()
        self._names.append(name)
        self._bytes += tensor.nbytes
        if self._mine:
            self._held[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)

    def finish(self) -> dict[Location, object]:
        """Returns the index file, if there is more than one file to list."""
        self._end_file(only=self._files == 0)
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._weight_map}
        return (
            {self.folder / f"{self.stem}.safetensors.index.json": index} if self._files > 1 else {}
        )

    def _begin_file(self) -> None:
        self._names: list[str] = []
        self._held: dict[str, Tensor] = {}
        self._bytes, self._mine = 0, next(self.turns)

    def _end_file(self, only: bool) -> None:
        self._files += 1
        self._total_bytes += self._bytes
        file = self.folder / f"{self.stem}{'' if only else f'-{self._files:05d}'}.safetensors"
        self._weight_map |= dict.fromkeys(self._names, file.name)
        if self._mine and not self.error:
            try:
                self.staged[file] = file.staging_path()
                save_file(self._held, self.staged[file], {"format": "pt"})
            except (OSError, SafetensorError) as error:
                self.error = str(error)
        self._held = {}

"""Writes a stream of tensors as bounded safetensors files, which the ranks take turns to hold."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tokenmill.storage import Location
from tokenmill.training.ranks import Ranks

FILE_BYTES = 1 << 30


class TensorFiles:
    """Every rank adds the same tensors. Once each holds a file, they all write at the same time."""

    def __init__(self, folder: Location, stem: str, ranks: Ranks, first_rank: int) -> None:
        self._folder, self._stem, self._world = folder, stem, ranks.world
        self._turn = (ranks.rank - first_rank) % ranks.world
        self._numbers: dict[str, int] = {}  # the file of each tensor
        self._number = self._file_bytes = self._total_bytes = 0
        self._held: dict[str, Tensor] = {}
        self.staged: dict[Location, Path] = {}  # this rank's files, still to be published
        # Kept, not raised: the other ranks are waiting for the next tensor.
        self.error: str | None = None

    def add(self, name: str, tensor: Tensor) -> None:
        if self._file_bytes and self._file_bytes + tensor.nbytes > FILE_BYTES:
            self._number, self._file_bytes = self._number + 1, 0
            if self._number % self._world == 0:
                self._stage()
        self._numbers[name] = self._number
        self._file_bytes += tensor.nbytes
        self._total_bytes += tensor.nbytes
        if self._number % self._world == self._turn:
            self._held[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)

    def finish(self) -> dict[Location, object]:
        """Returns the index file, if there is more than one file to list."""
        self._stage()
        if self._number == 0:
            return {}
        weight_map = {name: self._file_of(name).name for name in self._numbers}
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
        return {self._folder / f"{self._stem}.safetensors.index.json": index}

    def _file_of(self, name: str) -> Location:
        suffix = f"-{self._numbers[name] + 1:05d}" if self._number else ""
        return self._folder / f"{self._stem}{suffix}.safetensors"

    def _stage(self) -> None:
        held, self._held = self._held, {}
        if held and not self.error:
            file = self._file_of(next(iter(held)))
            try:
                self.staged[file] = file.staging_path()
                save_file(held, self.staged[file], {"format": "pt"})
            except (OSError, SafetensorError) as error:
                self.error = str(error)

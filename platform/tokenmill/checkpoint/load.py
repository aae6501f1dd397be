"""Reads weights, from safetensors only: a pickle can run code."""

import collections
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.manifest import VALUE_HEAD
from tokenmill.errors import DamagedFile, UserError
from tokenmill.model.decoder import empty_decoder
from tokenmill.model.families import family_of
from tokenmill.model.weight_names import Stack, import_parameter
from tokenmill.storage import Location


class StoredTensors:
    """The tensors of STEM.safetensors, or of the files that STEM.safetensors.index.json lists."""

    def __init__(self, folder: Location, stem: str) -> None:
        self._folder = folder
        # Tensors are read in the order they were written, so two open files suffice at any size.
        self._file = functools.lru_cache(2)(lambda name: _map_file(folder / name))
        single, index = f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if (folder / single).exists():
            self.files = dict.fromkeys(self._file(single).keys(), single)
        elif index.exists():
            self.files = index.read_json()["weight_map"]
        else:
            raise UserError(f"{folder} has no {single}: convert its weights to safetensors")

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.files:
            raise DamagedFile(f"{self._folder} lacks the tensor {name}")
        return self._file(self.files[name]).get_tensor(name)


def _map_file(file: Location) -> Any:
    try:
        if file.is_local:
            return safe_open(file.path, "pt")
        with tempfile.TemporaryDirectory() as scratch:  # the map outlives the file's name
            file.download(Path(scratch, file.name))
            return safe_open(Path(scratch, file.name), "pt")
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedFile(f"{file} cannot be read: {error}") from None


def read_parameters(model: ModelFolder, stack: Stack = torch.stack) -> Iterator[tuple[str, Tensor]]:
    """Each of the decoder's parameters in turn, in its stored dtype."""
    stored, prefix = StoredTensors(model.location, "model"), family_of(model.config).base_prefix

    def read(name: str) -> Tensor:
        bare = name.removeprefix(prefix)
        return stored[bare if bare in stored.files else name]

    for name, expected in empty_decoder(model.config).named_parameters():
        tensor = import_parameter(model.config, name, read, stack)
        if tensor.shape != expected.shape:
            raise DamagedFile(
                f"{model.location}: {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(expected.shape)}"
            )
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise UserError(f"{model.location}: {tensor.dtype} weights are not supported")
        yield name, tensor


def read_value_head(model: ModelFolder) -> Tensor | None:
    folder = model.location / VALUE_HEAD
    return StoredTensors(folder, "model")["score.weight"] if folder.is_folder() else None


def hollow_stack(experts: list[Tensor]) -> Tensor:
    """A stack's shape and dtype, without its memory."""
    return experts[0].new_full((), torch.nan).expand(len(experts), *experts[0].shape)


def check_weights(model: ModelFolder) -> None:
    """Raises what loading would, so that it need not be dug out of a failed worker."""
    if model.location.is_local:  # mapping is free; downloading twice is not
        collections.deque(read_parameters(model, hollow_stack), maxlen=0)

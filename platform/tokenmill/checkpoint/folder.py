"""Finds the model folder that a user means, and reads its small files."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from tokenmill.artifacts import fingerprint
from tokenmill.checkpoint.manifest import CHECKPOINTS, STAGES, StagesManifest, newest_checkpoint
from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.model.config_json import read_config, write_config
from tokenmill.storage import Location
from tokenmill.text.tokenizer import FILES as TOKENIZER_FILES
from tokenmill.text.tokenizer import Tokenizer

ADAPTER_CONFIG = "adapter_config.json"
_SAMPLED_TENSORS = 96
_SMALL_FILES = ["config.json", ADAPTER_CONFIG, "generation_config.json", *TOKENIZER_FILES]
_WEIGHT_FILES = ["adapter_model.safetensors", "model*.safetensors", "model.safetensors.index.json"]


def find_model(name: str, weights: bool = True) -> Location:
    """`name` is a model or tokenizer folder, a run folder or a Hub id with any @revision."""
    location = Location.of(name)
    if location.is_folder():
        if not (location / CHECKPOINTS).is_folder():
            return location
        if newest := newest_checkpoint(location):
            stages = StagesManifest.find(location / STAGES)
            if stages and stages.base == newest[0].name:
                return find_model(str(location / STAGES / stages.runs[-1]))
            return newest[0]
        raise UserError(f"the run in {name} has no complete checkpoint yet")
    # A mistyped path below an existing folder is not something to ask the Hub for.
    looks_like_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w.-]+)?", name)
    if location.exists() or not looks_like_id or os.path.isdir(os.path.dirname(name)):
        raise UserError(f"{name} is not a model folder, a run folder or a Hub id")
    from tokenmill.checkpoint.hub import download

    return download(name, _SMALL_FILES + (_WEIGHT_FILES if weights else []))


def portable_name(name: str) -> str:
    """A MODEL as a process in another directory must name it."""
    return str(Location.of(name)) if Location.of(name).is_folder() else name


def read_shape(file: Location) -> ModelConfig:
    settings = file.read_json()
    try:
        return read_config(settings)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def stop_tokens_in(
    folder: Location, config: dict[str, Any], tokenizer: Tokenizer
) -> frozenset[int]:
    file = folder / "generation_config.json"
    stop = (config | (file.read_json() if file.exists() else {})).get("eos_token_id")
    stop = tokenizer.eos_id if stop is None else stop
    return frozenset(stop if isinstance(stop, list) else [stop])


def write_text_files(
    folder: Location, tokenizer: Tokenizer, stop_tokens: list[int]
) -> dict[str, Any]:
    """The tokenizer, and the ids that generation needs. Returns those."""
    special_ids = {
        "bos_token_id": next(iter(tokenizer.bos_ids), tokenizer.eos_id),
        "eos_token_id": stop_tokens,
        "pad_token_id": tokenizer.eos_id,
    }
    (folder / "generation_config.json").write_json(special_ids)
    tokenizer.save(folder)
    return special_ids


def write_small_files(
    folder: Location, config: ModelConfig, tokenizer: Tokenizer, stop_tokens: list[int], dtype: str
) -> None:
    """All of a model folder but its weights. config.json comes last, as it makes it a model."""
    special_ids = write_text_files(folder, tokenizer, stop_tokens) | {"pad_token_id": None}
    (folder / "config.json").write_json(write_config(config) | special_ids | {"dtype": dtype})


@dataclass(frozen=True)
class ModelFolder:
    source: str  # opens the same weights on any node: a Hub id, or one checkpoint's path
    location: Location
    config: ModelConfig
    tokenizer: Tokenizer
    stop_tokens: frozenset[int]

    @staticmethod
    def open(name: str, weights: bool = True) -> "ModelFolder":
        """Without `weights`, a Hub model's are not downloaded."""
        location = find_model(name, weights)
        file = location / "config.json"
        if not file.exists() and (location / ADAPTER_CONFIG).exists():
            raise UserError(
                f"{name} is an adapter: use `tokenmill merge`, or `serve BASE --adapter`"
            )
        if not file.exists():
            raise UserError(f"{name} has no config.json and no checkpoints: it is not a model")
        config, tokenizer = read_shape(file), Tokenizer.load(location)
        stop_tokens = stop_tokens_in(location, file.read_json(), tokenizer)
        source = str(location) if Location.of(name).is_folder() else name
        return ModelFolder(source, location, config, tokenizer, stop_tokens)

    @property
    def vocabulary(self) -> int:
        """The ids that stand for text. An embedding is often padded beyond them."""
        return min(self.tokenizer.vocab_size, self.config.vocab_size)

    def fingerprint(self) -> str:
        """Of all that decides its answers."""
        contents = self.weights_fingerprint(), self.tokenizer.fingerprint, repr(self.config)
        return fingerprint(contents, self.tokenizer.chat_template, sorted(self.stop_tokens))

    def weights_fingerprint(self) -> str:
        """From pages spread over each file, so it is quick at any size. Then from some of each
        file's tensors, because pages can all miss the few that an adapter changed."""
        pages, tensors = hashlib.sha256(), hashlib.sha256()
        for info in self.location.listing():
            if info.extension == "safetensors":
                with self.location.filesystem.open_input_file(info.path) as file:
                    for offset in range(0, info.size, info.size // 16 + 1):
                        pages.update(file.read_at(4096, offset))
                    for offset in _some_tensor_starts(file):
                        tensors.update(file.read_at(1 << 15, offset))  # a whole row, mostly
        return pages.hexdigest()[:32] + tensors.hexdigest()[:16]


def _some_tensor_starts(file: Any) -> list[int]:
    """None in a damaged file, which loading will report."""
    try:
        size = int.from_bytes(file.read_at(8, 0), "little")
        header = json.loads(file.read_at(min(size, file.size()), 8))
        names = sorted(header.keys() - {"__metadata__"}, key=fingerprint)[:_SAMPLED_TENSORS]
        return [min(8 + size + header[name]["data_offsets"][0], file.size()) for name in names]
    except (ValueError, LookupError, TypeError, AttributeError, OSError):
        return []

"""Paths that may be local, `s3://` or `gs://`. Inputs may also be on the Hub."""

import functools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from tokenmill.errors import DamagedFile, UserError


@functools.cache
def _bucket_filesystem(bucket_uri: str) -> fs.FileSystem:
    return fs.FileSystem.from_uri(bucket_uri)[0]


def hub_filesystem() -> Any:
    from huggingface_hub import HfFileSystem

    return HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"))


@dataclass(frozen=True, order=True)
class Location:
    """A file or folder. It is absolute, because a worker's directory is not the driver's."""

    scheme: str
    path: str

    @staticmethod
    def of(name: "str | Path | Location") -> "Location":
        scheme, separator, path = str(name).partition("://")
        if not separator:
            return Location("", os.path.abspath(os.path.expanduser(str(name))))
        if scheme not in ("s3", "gs"):
            raise UserError(f"{name}: use a local path, or one that starts with s3:// or gs://")
        return Location(scheme, path.rstrip("/"))

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.scheme}://{self.path}"

    def __truediv__(self, name: str) -> "Location":
        return Location(self.scheme, f"{self.path.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(self.scheme, os.path.dirname(self.path))

    @property
    def filesystem(self) -> fs.FileSystem:
        if self.is_local:
            return fs.LocalFileSystem()
        if self.scheme == "hf":
            return fs.PyFileSystem(fs.FSSpecHandler(hub_filesystem()))
        return _bucket_filesystem(f"{self.scheme}://{self.path.split('/')[0]}")

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == fs.FileType.Directory

    def listing(self, recursive: bool = False) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return sorted(self.filesystem.get_file_info(selector), key=lambda info: info.path)

    def children(self) -> list["Location"]:
        return [self / info.base_name for info in self.listing()]

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read_json(self) -> dict[str, Any]:
        try:
            return json.loads(self.read())
        except ValueError as error:
            raise DamagedFile(f"{self} is not valid JSON: {error}") from None

    def map(self) -> pa.Buffer:
        """The contents: memory-mapped when local, downloaded otherwise."""
        with pa.memory_map(self.path) if self.is_local else self.open() as file:
            return file.read_buffer()

    def download(self, target: Path) -> None:
        fs.copy_files(self.path, str(target), source_filesystem=self.filesystem)

    def write(self, contents: bytes | memoryview) -> None:
        staged = self.staging_path()
        try:
            staged.write_bytes(contents)
            self.publish(staged)
        finally:
            staged.unlink(missing_ok=True)

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=2).encode() + b"\n")

    def write_json_lines(self, rows: Iterable[Any]) -> None:
        self.write("".join(json.dumps(row) + "\n" for row in rows).encode())

    def staging_path(self) -> Path:
        """A local path to write to first. `publish` then makes it appear here, whole."""
        folder = Path(self.parent.path if self.is_local else tempfile.gettempdir())
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f".{self.name}.{uuid.uuid4().hex}.partial"

    @property
    def is_staged(self) -> bool:
        return self.name.startswith(".") and self.name.endswith(".partial")

    def publish(self, staged: Path) -> None:
        if self.is_local:
            with staged.open("rb") as file:
                os.fsync(file.fileno())
            staged.replace(self.path)
        else:
            fs.copy_files(str(staged), self.path, destination_filesystem=self.filesystem)
            staged.unlink()

    def delete(self) -> None:
        if self.is_folder():
            (shutil.rmtree if self.is_local else self.filesystem.delete_dir)(self.path)
        elif self.exists():
            self.filesystem.delete_file(self.path)

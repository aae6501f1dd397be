"""The checkpoints that a model came from."""

from typing import NamedTuple

from tokenmill.checkpoint.manifest import CheckpointManifest
from tokenmill.storage import Location


class Ancestor(NamedTuple):
    folder: Location
    manifest: CheckpointManifest

    @property
    def shard_folders(self) -> list[str]:
        data = self.manifest.config["data"]
        return [data["path"]] if "path" in data else list(data.get("mix", ()))


def lineage(folder: Location, manifest: CheckpointManifest | None = None) -> list[Ancestor]:
    """The model's own first. Empty for a model that was trained elsewhere."""
    found: dict[Location, Ancestor] = {}
    while folder not in found and (manifest := manifest or CheckpointManifest.find(folder)):
        found[folder] = Ancestor(folder, manifest)
        folder, manifest = Location.of(manifest.config["model"]["init"] or folder), manifest.parent
    return list(found.values())

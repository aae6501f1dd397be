"""What a run trains on: one shard set, or several in fixed shares."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from tokenmill.artifacts import fingerprint
from tokenmill.data.cache import DEFAULT_CACHE_GB
from tokenmill.data.shards import TOKENIZER_FOLDER, DataManifest
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer


class ShardSet(NamedTuple):
    folder: Location
    manifest: DataManifest
    weight: int

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.folder / TOKENIZER_FOLDER)
        if tokenizer.fingerprint != self.manifest.tokenizer:
            raise UserError(
                f"the shards in {self.folder} were made with another tokenizer than the one "
                "now beside them: build them again, in a new folder"
            )
        return tokenizer


@dataclass(frozen=True)
class Mixture:
    sets: list[ShardSet]
    cache_gb: float

    @staticmethod
    def read(weights: Mapping[str, float], cache_gb: float = DEFAULT_CACHE_GB) -> "Mixture":
        exact = [Fraction(str(weight)) for weight in weights.values()]
        shares = [weight / sum(exact) for weight in exact]
        scale = math.lcm(*(share.denominator for share in shares))
        sets = [
            ShardSet(folder, DataManifest.read(folder), int(share * scale))
            for folder, share in zip(map(Location.of, weights), shares, strict=True)
        ]
        # By contents, so that neither their names nor their order in the config matters.
        mixture = Mixture(sorted(sets, key=lambda one: one.manifest.fingerprint), cache_gb)
        if len(sets) > 1:
            mixture._check()
        return mixture

    def __str__(self) -> str:
        return ", ".join(str(one.folder) for one in self.sets)

    @property
    def fingerprint(self) -> str:
        if len(self.sets) == 1:
            return self.sets[0].manifest.fingerprint
        return fingerprint([(one.manifest.fingerprint, one.weight) for one in self.sets])

    @property
    def shares(self) -> dict[str, float]:
        total = sum(one.weight for one in self.sets)
        return {str(one.folder): one.weight / total for one in self.sets}

    def load_tokenizer(self) -> Tokenizer:
        """That of a set of chats, if there is one, for its template."""
        return max(self.sets, key=lambda one: one.manifest.has_chats).load_tokenizer()

    def as_config(self) -> dict[str, Any]:
        return {"mix": self.shares} if len(self.sets) > 1 else {"path": str(self)}

    def origins(self) -> list[dict[str, Any]]:
        kept = {"files", "documents", "model_labelled"}
        return [one.manifest.model_dump(include=kept) for one in self.sets]

    def _check(self) -> None:
        loaded = ((one, one.load_tokenizer()) for one in self.sets)
        for (before, earlier), (one, tokenizer) in itertools.pairwise(loaded):
            if one.manifest.fingerprint == before.manifest.fingerprint:
                raise UserError(f"{before.folder} and {one.folder} are the same data: name it once")
            if not tokenizer.same_ids_as(earlier):
                raise UserError(
                    f"the shards in {one.folder} were made with another tokenizer than those in "
                    f"{before.folder}: build them again with one"
                )

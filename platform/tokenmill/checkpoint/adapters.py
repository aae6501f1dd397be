"""Finds a LoRA adapter in PEFT's format, and reads its small files."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenmill.artifacts import Manifest
from tokenmill.checkpoint.folder import ADAPTER_CONFIG, ModelFolder, find_model, stop_tokens_in
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.text.tokenizer import FILES, Tokenizer

ADAPTER = "adapter"  # a checkpoint's subfolder
_SUPPORTED: dict[str, Any] = {
    "peft_type": "LORA",
    "bias": "none",
    **dict.fromkeys(["use_dora", "use_qalora", "lora_bias", "modules_to_save"]),
    **dict.fromkeys(["target_parameters", "layer_replication", "trainable_token_indices"]),
    **dict.fromkeys(["alora_invocation_tokens", "arrow_config"]),
}
# These change the base's weights too, and the adapter's files do not say how.
_OTHER_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")


class AdapterManifest(Manifest):
    KIND: ClassVar[str] = "adapter"
    FORMAT: ClassVar[int] = 1

    base: str  # the fingerprint of its weights


@dataclass(frozen=True)
class AdapterFolder:
    source: str
    location: Location
    settings: dict[str, Any]

    @staticmethod
    def open(name: str) -> "AdapterFolder":
        """`name` is an adapter's folder or Hub id, or a checkpoint or run that has one."""
        location = find_model(name)
        location = location / ADAPTER if (location / ADAPTER).is_folder() else location
        if not (file := location / ADAPTER_CONFIG).exists():
            raise UserError(f"{name} has no {ADAPTER_CONFIG}: name an adapter, or a LoRA run")
        settings = file.read_json()
        for key, value in _SUPPORTED.items():
            if (settings.get(key) or value) != value:
                raise UserError(f"{file}: {key}={settings[key]!r} is not supported")
        if str(start := settings.get("init_lora_weights")).startswith(_OTHER_STARTS):
            raise UserError(f"{file}: init_lora_weights={start!r} is not supported")
        source = str(location) if Location.of(name).is_folder() else name
        return AdapterFolder(source, location, settings)

    def check_base(self, base: ModelFolder) -> None:
        """Only our own adapters record which weights they were trained on."""
        manifest = AdapterManifest.find(self.location)
        if manifest and manifest.base != base.weights_fingerprint():
            trained_on = self.settings["base_model_name_or_path"]
            raise UserError(f"{self.source} is an adapter of {trained_on}, not of {base.source}")

    def over(self, base: ModelFolder) -> ModelFolder:
        """The base, with the chat template and stop tokens that the adapter was trained with."""
        if not (self.location / FILES[0]).exists():
            return base
        if not (tokenizer := Tokenizer.load(self.location)).same_ids_as(base.tokenizer):
            raise UserError(f"{self.source} has another tokenizer than {base.source}")
        stop_tokens = base.stop_tokens | stop_tokens_in(self.location, {}, tokenizer)
        return dataclasses.replace(base, tokenizer=tokenizer, stop_tokens=stop_tokens)


def with_adapters(base: ModelFolder, adapters: Mapping[str, str]) -> dict[str, ModelFolder]:
    """The model that each name stands for. The base's own name is empty."""
    return {"": base} | {name: AdapterFolder.open(own).over(base) for name, own in adapters.items()}

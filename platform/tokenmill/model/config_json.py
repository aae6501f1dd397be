"""Reads and writes a `config.json`, by its family's row."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tokenmill.errors import UserError, describe_invalid
from tokenmill.model.config import ModelConfig
from tokenmill.model.families import FAMILIES, family_of

_NEVER_SUPPORTED = {"quantization_config": None, "partial_rotary_factor": 1}


def read_config(stored: Mapping[str, Any]) -> ModelConfig:
    """Translates a `config.json`, refusing by name whatever the decoder would get wrong."""
    family = FAMILIES.get(str(stored.get("model_type")))
    if family is None:
        raise UserError(
            f"model_type {stored.get('model_type')!r} is not supported; "
            f"these are: {', '.join(FAMILIES)}"
        )
    if (named := stored.get("architectures")) and not any(map(family.describes, named)):
        raise UserError(f"architectures={named!r} is not supported, only {family.architecture}")
    for key, value in {**family.supported, **_NEVER_SUPPORTED}.items():
        if stored.get(key) not in (None, value):
            raise UserError(f"{key}={stored[key]!r} is not supported, only {value!r}")

    stored = {"num_experts": stored.get("num_local_experts"), **stored, **_read_rope(stored)}
    given = {
        field: stored[key] for field, key in family.keys.items() if stored.get(key) is not None
    }
    fields = {**family.defaults, **given, **family.fixed, "family": family.model_type}
    if stored.get("sliding_window", 0) is None:  # here alone, a null is not the default
        fields["sliding_window"] = None
    if "width" in fields and fields.get("heads"):
        fields.setdefault("kv_heads", fields["heads"])
        fields.setdefault("head_dim", fields["width"] // fields["heads"])
        fields.setdefault("mlp_width", 4 * fields["width"])
    try:
        config = TypeAdapter(ModelConfig).validate_python(fields)
    except ValidationError as error:
        raise UserError(describe_invalid(error.errors())) from None
    usable = min(config.context, config.sliding_window or config.context)
    return dataclasses.replace(config, context=usable)


def _read_rope(stored: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`; 4 wrote `rope_theta` and `rope_scaling`."""
    rope = dict(stored.get("rope_scaling") or stored.get("rope_parameters") or {})
    theta = rope.pop("rope_theta", stored.get("rope_theta"))
    rope.setdefault("rope_type", rope.pop("type", "default"))
    if (share := rope.pop("partial_rotary_factor", 1)) != 1:
        raise UserError(f"partial_rotary_factor={share!r} is not supported, only 1")
    return {"rope_theta": theta, "rope_scaling": None if rope["rope_type"] == "default" else rope}


def write_config(config: ModelConfig) -> dict[str, Any]:
    family = family_of(config)
    fields = TypeAdapter(ModelConfig).dump_python(config, exclude_none=True)
    fields["sliding_window"] = config.sliding_window
    return {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        **{key: fields[field] for field, key in family.keys.items() if field in fields},
        **family.supported,
    }

"""Reads a YAML config or a shipped preset, and applies `key=value` overrides."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from tokenmill.data.decoding import read_text
from tokenmill.errors import UserError, describe_invalid
from tokenmill.storage import Location
from tokenmill.training.config import Config

PRESETS = Path(__file__).parent / "configs"
_MAX_CONFIG_BYTES = 1 << 20


class _TextLoader(yaml.BaseLoader):
    """Scalars stay text for pydantic to read, because YAML 1.1 misreads `3e-4`, `1:2` and `no`."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is given twice", key.start_mark
                )
        return super().construct_mapping(node, deep)


def is_config(name: str) -> bool:
    """Rather than a MODEL."""
    is_preset = (PRESETS / f"{name}.yaml").is_file() and not Location.of(name).is_folder()
    return is_preset or name.lower().endswith((".yaml", ".yml"))


def load_config(name: str | None, overrides: Sequence[str] = (), **defaults: Any) -> Config:
    settings = _merge(defaults, _read(_find(name, Location.of(".")), seen=()) if name else {})
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(
                f"{override}: a setting looks like train.steps=100 or data.inputs=text/"
            )
        # Only a list or mapping is YAML: a path may hold `#` or `: `.
        is_yaml = text.startswith(("[", "{")) or text in ("", "null")
        value = _parse(text, key) if is_yaml else text
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = _merge(settings, value)
    run = {"run": {"dir": f"runs/{Path(name or 'model').stem}"}}
    try:
        return Config.model_validate(_merge(run, _without_nulls(settings)))
    except ValidationError as error:
        problems = describe_invalid(map(_with_nearest_key, error.errors()))
        raise UserError(f"{name or 'the settings'}: {problems}") from None


def _with_nearest_key(problem: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a key that is misspelt, cut to its initials or in the wrong section."""
    if problem["type"] != "extra_forbidden":
        return problem
    *path, given = map(str, problem["loc"])
    sections = {name: field.annotation for name, field in Config.model_fields.items()}
    keys = [
        (own, key) for own, kind in sections.items() for key in getattr(kind, "model_fields", ())
    ]

    def likeness(section: str, key: str) -> float:
        initials = "".join(word[0] for word in key.split("_"))
        spelling = 1 if given == initials else difflib.SequenceMatcher(None, given, key).ratio()
        return spelling + 0.01 * (section in path)

    nearest = max(keys, key=lambda pair: likeness(*pair))
    if likeness(*nearest) < 0.7 or [*nearest] == [*path[-1:], given]:
        return problem
    return {**problem, "type": "", "msg": f"unknown key. Did you mean {'.'.join(nearest)}?"}


def _find(name: str, beside: Location) -> Location:
    own = Location.of(name) if name.startswith(("/", "~")) or "://" in name else beside / name
    preset = PRESETS / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    for file in (Location.of(own), Location.of(preset)):
        if file.exists() and not file.is_folder():
            return file
    presets = ", ".join(sorted(path.stem for path in PRESETS.glob("*.yaml")))
    raise UserError(f"{name} is neither a file nor a preset ({presets})")


def _read(file: Location, seen: tuple[Location, ...]) -> dict[str, Any]:
    if file in seen:
        raise UserError(f"{file} extends itself")
    if file.info().size > _MAX_CONFIG_BYTES:
        raise UserError(f"{file} is over 1 MiB: it cannot be a config")
    settings = _parse(read_text(file), str(file)) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{file} must hold sections such as `train:`")
    if base := settings.pop("extends", None):
        return _merge(_read(_find(str(base), file.parent), (*seen, file)), settings)
    return settings


def _parse(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{origin}: {error}") from None


def _merge(base: Any, change: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    return base | {key: _merge(base.get(key), value) for key, value in change.items()}


def _without_nulls(settings: Any) -> Any:
    """A null restores the default."""
    if not isinstance(settings, dict):
        return settings
    return {key: _without_nulls(value) for key, value in settings.items() if value is not None}

"""YAML that Kubernetes reads as we mean it."""

import re
from typing import Any

import yaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    """kubectl takes more for numbers and truth values than PyYAML does, such as `1e3` and `y`."""
    is_plain = re.fullmatch(r"[A-Za-z/].+|\d+(m|Gi|Ti)", text)
    style = "|" if "\n" in text else None if is_plain else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def as_yaml(*documents: Any) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 16)

"""Fetches a model's files from the Hub, into the usual cache."""

from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm

from tokenmill.errors import UserError
from tokenmill.storage import Location

_QUIET_SECONDS = 2


class _LateBar(tqdm):
    """Shows nothing for files that are already here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS})

    def refresh(self, *arguments: Any, **options: Any) -> None:
        if self.format_dict["elapsed"] > _QUIET_SECONDS:
            super().refresh(*arguments, **options)


def download(hub_id: str, patterns: list[str]) -> Location:
    repository, _, revision = hub_id.partition("@")
    try:
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, tqdm_class=_LateBar
        )
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(
            f"{hub_id} is not a folder, and the Hub did not give it ({reason}). A Hub id is "
            "OWNER/NAME, and a private or gated model needs HF_TOKEN"
        ) from None
    return Location.of(folder)

"""Finds the files of a Hub data set, at one commit."""

from tokenmill.errors import UserError
from tokenmill.storage import Location, hub_filesystem


def pinned(name: str) -> Location:
    """The Hub has no modification times, so the commit is what tells a changed input."""
    path = name.removeprefix("hf://").rstrip("/")
    if not path.startswith("datasets/") or path.count("/") < 2:
        raise UserError(f"{name}: a Hub data set is named hf://datasets/OWNER/NAME/FILES")
    from huggingface_hub import HfApi

    hub = hub_filesystem()
    try:
        found = hub.resolve_path(path)
        commit = HfApi(hub.endpoint).dataset_info(found.repo_id, revision=found.revision).sha
    except Exception as error:  # the library's errors, and its HTTP client's, have no common base
        raise UserError(f"{name} cannot be read from the Hub: {error}") from None
    return Location("hf", f"datasets/{found.repo_id}@{commit}/{found.path_in_repo}".rstrip("/"))

"""The library: model, kernels, data, training and engine. It never imports Ray."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from tokenmill.errors import UserError
from tokenmill.process import uncollected

if TYPE_CHECKING:
    from tokenmill.language_model import LanguageModel

__all__ = ["UserError", "load"]


def load(model: str | PathLike[str], **options: Any) -> "LanguageModel":
    """Loads a checkpoint folder, a run folder or a Hub id into an engine in this process.

    The options are those of `tokenmill serve`, such as `quantize="int8"`.
    """
    with uncollected():
        from tokenmill.language_model import LanguageModel

    return LanguageModel(str(model), **options)

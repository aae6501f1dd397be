"""Writes a model folder whose weights have an adapter added in."""

import torch

from tokenmill.checkpoint.adapter_weights import merged, read_factors
from tokenmill.checkpoint.adapters import AdapterFolder
from tokenmill.checkpoint.folder import ModelFolder, write_small_files
from tokenmill.checkpoint.load import read_parameters
from tokenmill.checkpoint.tensor_files import TensorFiles
from tokenmill.errors import UserError
from tokenmill.model.weight_names import export_parameters
from tokenmill.storage import Location
from tokenmill.training.ranks import Ranks


def merge_adapter(
    adapter: AdapterFolder, base: ModelFolder, out: Location, dtype: str | None
) -> None:
    """By default the weights keep the base's type."""
    if out.exists() and (not out.is_folder() or out.listing()):
        raise UserError(f"{out} already holds other files: choose a new or empty folder")
    adapter.check_base(base)
    factors, model = read_factors(adapter, base.config), adapter.over(base)
    dtype = dtype or str(next(read_parameters(base))[1].dtype).removeprefix("torch.")
    files = TensorFiles(out, "model", Ranks(0, 1, torch.device("cpu")), first_rank=0)
    try:
        for name, tensor in export_parameters(base.config, merged(read_parameters(base), factors)):
            files.add(name, tensor.to(getattr(torch, dtype)))
        indexes = files.finish()
        if files.error:
            raise UserError(f"could not write {out}: {files.error}")
        for file, staged in files.staged.items():
            file.publish(staged)
    finally:
        for staged in files.staged.values():
            staged.unlink(missing_ok=True)
    for file, index in indexes.items():
        file.write_json(index)
    write_small_files(out, base.config, model.tokenizer, sorted(model.stop_tokens), dtype)

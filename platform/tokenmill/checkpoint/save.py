"""Saves a Hugging Face model folder, with the state that resumes the run in a subfolder."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save as serialize
from torch import Tensor

from tokenmill.artifacts import MANIFEST
from tokenmill.checkpoint.adapter_weights import STEM, as_peft
from tokenmill.checkpoint.adapters import ADAPTER, AdapterManifest
from tokenmill.checkpoint.card import CARD, model_card
from tokenmill.checkpoint.folder import ADAPTER_CONFIG, write_small_files, write_text_files
from tokenmill.checkpoint.lineage import Ancestor
from tokenmill.checkpoint.manifest import (
    MASTER,
    TRAINING_STATE,
    VALUE_HEAD,
    CheckpointManifest,
    checkpoint_folder,
    checkpoint_folders,
    file_sizes,
)
from tokenmill.checkpoint.tensor_files import TensorFiles
from tokenmill.errors import UserError
from tokenmill.model.lora import factors_in
from tokenmill.model.weight_names import export_parameters
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.execution import Execution
from tokenmill.training.parameters import whole_model
from tokenmill.training.plan import Plan
from tokenmill.training.ranks import Ranks

log = logging.getLogger(__name__)


class Checkpointer:
    """Tensors are gathered and staged on the training thread. Only publishing runs behind it."""

    def __init__(
        self,
        plan: Plan,
        execution: Execution,
        ranks: Ranks,
        tokenizer: Tokenizer,
        upload_metrics: Callable[[], None],
    ) -> None:
        self._plan, self._ranks, self._tokenizer = plan, ranks, tokenizer
        self._dtype = torch.bfloat16 if execution.bf16 else torch.float32
        self._upload_metrics = upload_metrics
        self._group = dist.new_group(backend="gloo")  # for the publishing threads alone
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._pending: Future[None] = self._thread.submit(lambda: None)

    @property
    def failed(self) -> bool:
        """A full disk ends a run. An object store may well be back for the next checkpoint."""
        failed = self._pending.done() and self._pending.exception() is not None
        return failed and self._plan.folder.is_local

    def wait(self) -> None:
        """If the last save failed on any rank, this raises on all."""
        self._pending.result()

    def save(
        self, step: int, state: Iterable[tuple[str, str, Tensor]], counters: dict[str, int | float]
    ) -> None:
        if self._plan.folder.is_local:
            self.wait()
        elif failure := self._pending.exception():
            log.warning("Training goes on, but %s", failure)
        folder = checkpoint_folder(self._plan.folder, step)
        with contextlib.suppress(UserError):  # if storage is down, publishing will say so
            self._together(folder, on_first=folder.delete)  # what an interrupted attempt left
        weights = TensorFiles(folder, "model", self._ranks, first_rank=0)
        training = TensorFiles(folder / TRAINING_STATE, "state", self._ranks, first_rank=1)

        beside: dict[str, Tensor] = {}  # trained, but no part of a stock model

        def masters() -> Iterator[tuple[str, Tensor]]:
            for name, kind, tensor in state:
                training.add(f"{name}/{kind}", tensor)
                if kind == MASTER:
                    yield name, tensor

        stock = ((n, t.to(self._dtype)) for n, t in whole_model(self._plan, masters(), beside))
        for name, tensor in export_parameters(self._plan.model, stock):
            weights.add(name, tensor)
        indexes = weights.finish() | training.finish()
        staged, error = weights.staged | training.staged, weights.error or training.error

        def publish() -> None:
            try:
                self._together(folder, lambda: _publish(staged, error))
                self._together(
                    folder, on_first=lambda: self._complete(step, indexes, beside, counters)
                )
            except UserError:
                for path in staged.values():
                    path.unlink(missing_ok=True)
                self._together(folder, on_first=folder.delete)  # gives the space back
                raise
            if self._ranks.rank == 0:
                try:
                    self._prune(step)
                except OSError as problem:
                    log.warning("Could not delete an old checkpoint: %s", problem)

        self._pending = self._thread.submit(publish)

    def _together(
        self,
        folder: Location,
        on_all: Callable[[], None] = lambda: None,
        on_first: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns once every rank has done its part, and raises on all if one could not."""
        failure = None
        try:
            on_all()
            if self._ranks.rank == 0:
                on_first()
        except OSError as error:
            failure = str(error)
        if failure := next(filter(None, self._ranks.gather(failure, self._group)), None):
            raise UserError(
                f"could not save {folder}: {failure}. Earlier checkpoints are whole: "
                "once it can be written, the same command resumes"
            )

    def _complete(
        self,
        step: int,
        indexes: dict[Location, object],
        beside: dict[str, Tensor],
        counters: dict[str, int | float],
    ) -> None:
        plan, folder = self._plan, checkpoint_folder(self._plan.folder, step)
        for file, index in indexes.items():
            file.write_json(index)
        dtype = str(self._dtype).removeprefix("torch.")
        write_small_files(folder, plan.model, self._tokenizer, plan.stop_tokens, dtype)
        if (head := beside.get("value_head.weight")) is not None:
            (folder / VALUE_HEAD / "model.safetensors").write(serialize({"score.weight": head}))
        if plan.lora:
            self._write_adapter(folder / ADAPTER, beside, plan.lora.alpha)
        self._upload_metrics()
        manifest = CheckpointManifest(
            step=step,
            data=plan.data.fingerprint,
            config=plan.resolved_config(),
            state=counters,
            files=file_sizes(folder),  # before the card, which is the user's to edit
            origins=plan.data.origins(),
            parent=plan.parent,
        )
        (folder / CARD).write(model_card(Ancestor(folder, manifest)).encode(errors="replace"))
        manifest.write(folder)

    def _write_adapter(self, folder: Location, trained: dict[str, Tensor], alpha: float) -> None:
        plan = self._plan
        assert plan.init and plan.init_fingerprint
        tensors, settings = as_peft(plan.model, factors_in(trained), alpha, plan.init)
        (folder / f"{STEM}.safetensors").write(serialize(tensors, {"format": "pt"}))
        (folder / ADAPTER_CONFIG).write_json(settings)
        write_text_files(folder, self._tokenizer, plan.stop_tokens)
        AdapterManifest(base=plan.init_fingerprint).write(folder)

    def _prune(self, step: int) -> None:
        """Keeps the newest few and the milestones. Unfinished older ones go too."""
        train, newest = self._plan.train, checkpoint_folder(self._plan.folder, step)
        room = train.keep_checkpoints
        for folder in checkpoint_folders(self._plan.folder):
            if folder > newest:
                continue
            finished = (folder / MANIFEST).exists()
            number = int(folder.name.removeprefix("step-"))
            room -= finished
            if not (
                finished and (room >= 0 or (train.keep_every and number % train.keep_every == 0))
            ):
                (folder / MANIFEST).delete()  # first, so a half-deleted one never looks whole
                folder.delete()


def _publish(staged: dict[Location, Path], staging_error: str | None) -> None:
    if staging_error:
        raise OSError(staging_error)
    for file, path in staged.items():
        file.publish(path)

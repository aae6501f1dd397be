"""What a service begins with, however it is deployed."""

import contextlib
import logging

from tokenmill.checkpoint.adapters import AdapterFolder
from tokenmill.checkpoint.folder import ModelFolder, portable_name
from tokenmill.checkpoint.manifest import CHECKPOINTS
from tokenmill.engine.loading import check_loadable
from tokenmill.engine.options import EngineOptions
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill_serve.releases import History
from tokenmill_serve.settings import Scaling, ServiceSettings

log = logging.getLogger(__name__)

_FOLLOW_SECONDS = 5


def check_service(
    model: str, state: Location | None, follow: bool, engine: EngineOptions
) -> tuple[ModelFolder, EngineOptions]:
    """The model to serve first, and options whose paths any node can follow."""
    if follow and not (Location.of(model) / CHECKPOINTS).is_folder():
        raise UserError(f"--follow needs a run folder with a checkpoint, and {model} is none")
    if (name := _served_name(model)) in engine.adapters:
        raise UserError(f"--adapter {name}: that is the base model's name")
    folder = first_model(model, state, follow) if state else ModelFolder.open(model)
    draft = check_loadable(folder, engine)
    adapters = {own: AdapterFolder.open(path).source for own, path in engine.adapters.items()}
    speculate = draft.source if draft else engine.speculate
    return folder, engine.model_copy(update={"adapters": adapters, "speculate": speculate})


def service_settings(
    model: str,
    state: Location,
    admin_digest: bytes,
    key_digests: tuple[bytes, ...],
    max_requests: int | None,
    follow: bool,
    scaling: Scaling,
    engine: EngineOptions,
) -> ServiceSettings:
    return ServiceSettings(
        model=portable_name(model),
        name=_served_name(model),
        state=str(state),
        admin_digest=admin_digest,
        key_digests=key_digests,
        max_requests=max_requests or 8 * engine.max_sequences * scaling.most,
        follow_seconds=_FOLLOW_SECONDS if follow else None,
        scaling=scaling,
        engine=engine,
    )


def first_model(model: str, state: Location, follow: bool) -> ModelFolder:
    history = History.read(state)
    if follow and history.sources and not history.pinned:
        with contextlib.suppress(UserError):  # it is known to be good, and a newer one may not be
            return ModelFolder.open(history.sources[-1])
    if not (history.pinned and history.sources):
        return ModelFolder.open(model)
    log.warning("Serving %s, as an operator chose. To undo: promote %s", history.sources[-1], model)
    try:
        return ModelFolder.open(history.sources[-1])
    except UserError as error:
        raise UserError(f"{error}. To serve {model} instead, delete {state}") from None


def _served_name(model: str) -> str:
    return Location.of(model).name if Location.of(model).is_folder() else model

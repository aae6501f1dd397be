"""Resolves a config against its data and run folder, so mistakes surface before Ray starts."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from tokenmill.artifacts import MANIFEST
from tokenmill.checkpoint.folder import ModelFolder, find_model
from tokenmill.checkpoint.manifest import (
    CHECKPOINTS,
    CheckpointManifest,
    RunManifest,
    newest_checkpoint,
)
from tokenmill.data.mixture import Mixture
from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.model.families import family_of
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tokenizer_training import TURN_END
from tokenmill.tracking.metrics import METRICS
from tokenmill.training.config import (
    Config,
    DataSection,
    EvalSection,
    ModelSection,
    RunSection,
    TrainSection,
)
from tokenmill.training.sizing import derive_shape, derive_training

log = logging.getLogger(__name__)

# Saved state would mean something else if one of these changed.
_FIXED_FOR_A_RUN = {"objective", "seed", "sequence_length", "optimizer"}
# These shape the result, so a finished run does not stand for other values of them.
_SHAPE_THE_RESULT = {
    *("steps", "batch_size", "learning_rate", "embedding_rate", "head_rate", "weight_decay"),
    *("clip_norm", "schedule", "warmup_steps", "decay_share", "final_rate_share"),
    *("balance_loss", "router_z_loss"),
}


@dataclass(frozen=True)
class Plan:
    run: RunSection
    folder: Location
    data: Mixture
    model: ModelConfig
    init: str | None
    init_fingerprint: str | None
    stop_tokens: list[int]
    train: TrainSection
    eval: EvalSection
    # A rehearsal ends here, with all that a last step does, but at the whole run's settings.
    stop_at: int | None = None

    @property
    def last_step(self) -> int:
        return min(self.stop_at or self.train.steps, self.train.steps)

    def resolved_config(self) -> dict[str, Any]:
        return {
            "data": {"mix": self.data.shares}
            if len(self.data.sets) > 1
            else {"path": str(self.data)},
            "model": {
                "init": self.init,
                "init_fingerprint": self.init_fingerprint,
                **dataclasses.asdict(self.model),
            },
            "train": self.train.model_dump(mode="json"),
        }

    def resume_point(self) -> tuple[Location, CheckpointManifest] | None:
        return newest_checkpoint(self.folder)


def plan_run(config: Config) -> Plan:
    data = _mixture(config.data)
    tokenizer = data.load_tokenizer()
    if named := config.tokenizer.path:
        wanted = Tokenizer.load(find_model(named, weights=False))
        _check_tokenizer(data, tokenizer, wanted, "tokenizer.path", named)
    init, init_fingerprint, base = None, None, None
    if config.model.init is None:
        turn_ends = [i for i, token in tokenizer.special_tokens.items() if token == TURN_END]
        stop_tokens = sorted({tokenizer.eos_id, *turn_ends})
    else:
        source = ModelFolder.open(config.model.init)
        _check_tokenizer(data, tokenizer, source.tokenizer, "model.init", config.model.init)
        init, init_fingerprint, base = source.source, source.weights_fingerprint(), source.config
        stop_tokens = sorted(source.stop_tokens)
    model, train = resolve_sizes(config, base, tokenizer.vocab_size)
    folder = Location.of(config.run.dir)
    if folder.exists() and not folder.is_folder():
        raise UserError(f"run.dir: {folder} is a file, not a folder")
    return Plan(
        config.run, folder, data, model, init, init_fingerprint, stop_tokens, train, config.eval
    )


def resolve_sizes(
    config: Config, base: ModelConfig | None, vocab_size: int
) -> tuple[ModelConfig, TrainSection]:
    """`base` is the shape of `model.init`."""
    length = config.train.sequence_length
    if base is None:
        # Padded: matrix kernels are faster on such sizes.
        model = derive_shape(config.model, vocab_size + -vocab_size % 64, length)
    else:
        model = _continued_shape(config.model, base, length)
    family_of(model)
    train = derive_training(config.train, model, pretrained=base is not None)
    _check_expert_parallel(train, model)
    return model, train


def _mixture(section: DataSection) -> Mixture:
    if not (weights := {section.path: 1.0} if section.path else section.mix):
        raise UserError("data.path: required. Name a folder that `tokenmill data build` wrote")
    mixture = Mixture.read(weights, section.cache_gb)
    if of_pairs := [one.folder for one in mixture.sets if one.manifest.pairs]:
        raise UserError(
            f"{of_pairs[0]} holds preference pairs, and pretraining would learn the rejected "
            "answers too. Build the others as chats, with --map completion=chosen"
        )
    return mixture


def _check_tokenizer(data: Mixture, own: Tokenizer, wanted: Tokenizer, key: str, name: str) -> None:
    if not wanted.same_ids_as(own):
        raise UserError(
            f"the shards in {data} were made with another tokenizer than {key} has: "
            f"build them again with --tokenizer {name}"
        )


def _continued_shape(section: ModelSection, model: ModelConfig, length: int) -> ModelConfig:
    rope = section.model_fields_set & {"rope_theta", "rope_scaling"}
    if others := section.model_fields_set - rope - {"init"}:
        keys = ", ".join(f"model.{key}" for key in sorted(others))
        raise UserError(f"model.init fixes the shape: remove {keys}, or use the `continue` config")
    if model.rope_theta is None and (rope or length > model.context):
        raise UserError(f"model.init has {model.context} learned positions, which cannot stretch")
    if length > (model.sliding_window or length):
        raise UserError(
            f"model.init has sliding_window={model.sliding_window}, and longer sequences are not "
            "supported: lower train.sequence_length"
        )
    changes = {key: getattr(section, key) for key in rope}
    scaling = changes.get("rope_scaling")
    if scaling and scaling.rope_type != "linear" and not scaling.original_max_position_embeddings:
        trained = {"original_max_position_embeddings": model.context}
        changes["rope_scaling"] = dataclasses.replace(scaling, **trained)
    return dataclasses.replace(model, context=max(model.context, length), **changes)


def _check_expert_parallel(train: TrainSection, model: ModelConfig) -> None:
    size = train.expert_parallel
    if size == 1:
        return
    if not model.experts or model.experts % size:
        raise UserError(f"train.expert_parallel ({size}) must divide model.experts")
    if not train.workers or train.workers[0] != train.workers[1] or train.workers[0] % size:
        raise UserError(f"train.expert_parallel needs train.workers fixed at a multiple of {size}")
    if train.zero_stage == 3:
        raise UserError("train.expert_parallel does not work with ZeRO stage 3: use stage 2")


def check_resume(plan: Plan) -> int:
    """The step that the run folder has reached. Refuses to mix two different runs in it."""
    point = plan.resume_point()
    if RunManifest.find(plan.folder) is None:
        # Checkpoints that were copied here alone are still ours.
        for name in (MANIFEST,) if point else (MANIFEST, METRICS, CHECKPOINTS):
            if (plan.folder / name).exists():
                raise UserError(f"{plan.folder / name} is not a run's: choose another run.dir")
    if point is None:
        return 0
    saved, now = point[1], plan.resolved_config()

    def differences(section: str, keys: set[str]) -> list[str]:
        before, after = saved.config[section], now[section]
        return [
            f"{section}.{key} was {before[key]} and is now {after[key]}"
            for key in sorted(keys & before.keys())
            if before[key] != after[key]
        ]

    conflicts = differences("model", now["model"].keys() - {"init"})
    conflicts += differences("train", _FIXED_FOR_A_RUN)
    if saved.data != plan.data.fingerprint:
        conflicts.append(
            f"the data in {plan.data} is not what it was trained on"
            + ", or not in those shares" * (len(plan.data.sets) > 1)
        )
    changes = differences("train", _SHAPE_THE_RESULT)
    if saved.step >= plan.train.steps:
        conflicts += changes
    if conflicts:
        raise UserError(
            f"{plan.folder} holds another run, at step {saved.step}: {'; '.join(conflicts)}. "
            "Restore these, or choose a new run.dir"
        )
    for change in changes:
        log.warning("Resuming with a change: %s", change)
    return saved.step

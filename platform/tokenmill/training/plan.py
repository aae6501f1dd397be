"""Resolves a config against its data and run folder, so mistakes surface before Ray starts."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenmill.checkpoint.folder import ModelFolder, find_model
from tokenmill.checkpoint.manifest import (
    CheckpointManifest,
    newest_checkpoint,
)
from tokenmill.data.mixture import Mixture
from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.model.families import family_of
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tokenizer_training import TURN_END
from tokenmill.training.config import (
    ON_POLICY,
    Config,
    EvalSection,
    LoraSection,
    ModelSection,
    RunSection,
    TrainSection,
)
from tokenmill.training.sizing import Examples, derive_shape, derive_training, derive_tuning
from tokenmill.training.tuning import (
    checked_ending,
    examples_in,
    plan_prompts,
    read_mixture,
    resolve_lora,
    warn_of_cuts,
)

if TYPE_CHECKING:
    from tokenmill.training.prompts import Prompts
    from tokenmill.training.rewards import Reward


@dataclass(frozen=True)
class Plan:
    run: RunSection
    folder: Location
    data: "Mixture | Prompts"
    model: ModelConfig
    lora: LoraSection | None
    init: str | None
    init_fingerprint: str | None
    parent: CheckpointManifest | None
    stop_tokens: list[int]
    train: TrainSection
    reward: "Reward | None"
    eval: EvalSection
    # A rehearsal ends here, with all that a last step does, but at the whole run's settings.
    stop_at: int | None = None

    @property
    def last_step(self) -> int:
        return min(self.stop_at or self.train.steps, self.train.steps)

    @property
    def shards(self) -> Mixture:
        assert isinstance(self.data, Mixture)
        return self.data

    def open_init(self) -> ModelFolder:
        assert self.init
        if (model := ModelFolder.open(self.init)).weights_fingerprint() != self.init_fingerprint:
            raise UserError(f"model.init: {self.init} has changed since the run began")
        return model

    def resolved_config(self) -> dict[str, Any]:
        reward = {"reward_fingerprint": self.reward.fingerprint} if self.reward else {}
        return {
            "data": self.data.as_config(),
            "model": {
                "init": self.init,
                "init_fingerprint": self.init_fingerprint,
                "lora": self.lora and self.lora.model_dump(),
                **dataclasses.asdict(self.model),
            },
            "train": self.train.model_dump(mode="json", exclude=self.train.unused_keys) | reward,
        }

    def resume_point(self) -> tuple[Location, CheckpointManifest] | None:
        return newest_checkpoint(self.folder)


def plan_run(config: Config) -> Plan:
    check_start(config)
    source = ModelFolder.open(config.model.init) if config.model.init else None
    data: Mixture | Prompts
    if source and config.train.objective in ON_POLICY:
        data, reward, examples = plan_prompts(config, source)
    else:
        data, reward = read_mixture(config.data, config.train.objective), None
        examples = examples_in(data)
    tokenizer = data.load_tokenizer()
    if named := config.tokenizer.path:
        wanted = Tokenizer.load(find_model(named, weights=False))
        _check_tokenizer(data, tokenizer, wanted, "tokenizer.path", named)
    if source:
        _check_tokenizer(data, tokenizer, source.tokenizer, "model.init", source.source)
    model, train, lora = resolve_sizes(
        config, source.config if source else None, tokenizer.vocab_size, examples
    )
    if source and train.objective != "pretrain":
        stop_tokens = source.stop_tokens | {checked_ending(source, tokenizer, train, bool(lora))}
        warn_of_cuts(data, train.sequence_length)
    else:
        turn_ends = [i for i, token in tokenizer.special_tokens.items() if token == TURN_END]
        stop_tokens = source.stop_tokens if source else frozenset([tokenizer.eos_id, *turn_ends])
    folder = Location.of(config.run.dir)
    if folder.exists() and not folder.is_folder():
        raise UserError(f"run.dir: {folder} is a file, not a folder")
    init, digest = (source.source, source.weights_fingerprint()) if source else (None, None)
    return Plan(
        config.run,
        folder,
        data,
        model,
        lora,
        init,
        digest,
        CheckpointManifest.find(source.location) if source else None,
        sorted(stop_tokens),
        train,
        reward,
        config.eval,
    )


def check_start(config: Config) -> None:
    if not config.model.init and (config.model.lora or config.train.objective != "pretrain"):
        raise UserError("model.init: required. Name the model to start from")


def resolve_sizes(
    config: Config, base: ModelConfig | None, vocab_size: int, examples: Examples
) -> tuple[ModelConfig, TrainSection, LoraSection | None]:
    """`base` is the shape of `model.init`."""
    length = config.train.sequence_length
    if base is None:
        # Padded: matrix kernels are faster on such sizes.
        model = derive_shape(config.model, vocab_size + -vocab_size % 64, length)
    else:
        model = _continued_shape(config.model, base, length)
    family_of(model)
    lora = config.model.lora and resolve_lora(config.model.lora, model, base)
    if config.train.objective == "pretrain":
        train = derive_training(config.train, model, pretrained=base is not None)
    else:
        train = derive_tuning(config.train, model, examples, bool(lora))
    _check_expert_parallel(train, model)
    return model, train, lora


def _check_tokenizer(data: object, own: Tokenizer, wanted: Tokenizer, key: str, name: str) -> None:
    if not wanted.same_ids_as(own):
        raise UserError(
            f"the shards in {data} were made with another tokenizer than {key} has: "
            f"build them again with --tokenizer {name}"
        )


def _continued_shape(section: ModelSection, model: ModelConfig, length: int) -> ModelConfig:
    rope = section.model_fields_set & {"rope_theta", "rope_scaling"}
    if others := section.model_fields_set - rope - {"init", "lora"}:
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

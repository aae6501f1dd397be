"""A training config as the user writes it. `plan.py` fills in what is left out."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tokenmill.data.cache import DEFAULT_CACHE_GB
from tokenmill.data.options import BuildOptions, Strings, as_list
from tokenmill.evaluation.settings import Settings
from tokenmill.model.config import RopeScaling
from tokenmill.ranges import parse_range
from tokenmill.text.tokenizer_training import Algorithm

ObjectiveName = Literal["pretrain", "sft", "dpo", "reward", "ppo", "grpo"]
Layer = Literal["query", "key", "value", "output", "gate", "up", "down"]
ON_POLICY = ("ppo", "grpo")
_USED_BY = {
    "epochs": ("sft", "dpo", "reward", *ON_POLICY),
    "beta": ("dpo",),
    **dict.fromkeys(
        ["reward", "reply_tokens", "group_size", "kl_weight", "passes", "clip_range"], ON_POLICY
    ),
    **dict.fromkeys(["gae_lambda", "value_weight"], ("ppo",)),
}

Share = Annotated[float, Field(ge=0, le=1)]
Width = Annotated[int, Field(gt=0, multiple_of=8)]  # grouped matmul needs 16-byte strides


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def with_defaults(self, **derived: Any) -> Self:
        """Derived values stand wherever the user gave none."""
        unset = derived.keys() - self.model_fields_set
        return self.model_copy(update={key: derived[key] for key in unset})


class RunSection(Section):
    dir: str
    wandb: Literal["offline", "online", "disabled"] = "offline"
    wandb_project: str = "tokenmill"


class TokenizerSection(Section):
    vocab_size: PositiveInt = 32_768
    algorithm: Algorithm = "bpe"
    path: str | None = None  # use this tokenizer instead of training one


class DataSection(BuildOptions):
    path: str | None = None
    mix: dict[str, PositiveFloat] = Field(default_factory=dict)  # folders of shards -> weights
    inputs: Strings = Field(default_factory=list)
    cache_gb: NonNegativeFloat = DEFAULT_CACHE_GB

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if self.mix and (self.path or self.inputs):
            raise ValueError("mix takes the place of path and inputs: remove those")
        return self


class LoraSection(Section):
    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    alpha: PositiveFloat = 0  # 0: twice the rank
    targets: Annotated[list[Layer], BeforeValidator(as_list)] = Field(default_factory=list)  # all


class ModelSection(Section):
    init: str | None = None
    lora: LoraSection | None = None
    size: Annotated[int, Field(ge=1, le=256)] = 4
    layers: PositiveInt | None = None
    width: Width | None = None
    heads: PositiveInt | None = None
    kv_heads: PositiveInt | None = None
    head_dim: Annotated[int, Field(gt=0, multiple_of=2)] | None = None
    mlp_width: Width | None = None
    qk_norm: bool = True
    tie_head: bool = False
    experts: NonNegativeInt = 0
    experts_per_token: PositiveInt = 2
    rope_theta: Annotated[float, Field(gt=1)] = 10_000
    rope_scaling: RopeScaling | None = None


def reward_kind(name: str) -> Literal["scorer", "function", "model"]:
    """Of what `train.reward` names."""
    if name == "eval":
        return "scorer"
    return "function" if name.endswith(".py") or ".py:" in name else "model"


def _worker_range(value: Any) -> Any:
    return parse_range(value) if isinstance(value, str | int) else value


Workers = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_worker_range)]


class TrainSection(Section):
    """A default of 0 is derived from the model's size."""

    objective: ObjectiveName = "pretrain"
    seed: NonNegativeInt = 0
    steps: PositiveInt = 0
    epochs: PositiveFloat = 0
    sequence_length: Annotated[int, Field(ge=2)] = 0
    batch_size: PositiveInt = 0  # rows, chats, pairs or prompts, over all workers

    beta: PositiveFloat = 0.1
    reward: str | None = None
    reply_tokens: PositiveInt = 128
    group_size: Annotated[int, Field(ge=1, le=128)] = 0
    kl_weight: NonNegativeFloat = 0.05
    passes: PositiveInt = 1
    clip_range: PositiveFloat = 0.2
    gae_lambda: Share = 0.95
    value_weight: PositiveFloat = 0.1

    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: PositiveFloat = 0
    embedding_rate: PositiveFloat = 0
    head_rate: PositiveFloat = 0
    weight_decay: NonNegativeFloat = 0
    clip_norm: PositiveFloat = 1
    schedule: Literal["wsd", "cosine"] = "wsd"
    warmup_steps: NonNegativeInt = 0
    decay_share: Share = 0.5
    final_rate_share: Share = 0
    balance_loss: NonNegativeFloat = 0.01
    router_z_loss: NonNegativeFloat = 0.001
    spike_factor: Annotated[float, Field(gt=1)] = 10
    max_skipped_steps: PositiveInt = 10

    workers: Workers | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    expert_parallel: PositiveInt = 1
    micro_batch: PositiveInt | None = None  # rows
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: Literal["auto"] | bool = "auto"
    activation_checkpointing: bool = False
    offload_optimizer: bool = False

    checkpoint_every: PositiveInt = 500
    keep_checkpoints: PositiveInt = 5
    keep_every: PositiveInt | None = None
    validate_every: PositiveInt = 100
    validation_rows: PositiveInt = 64
    sample_prompts: Strings = [""]

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size * self.sequence_length

    @property
    def unused_keys(self) -> set[str]:
        return {key for key, users in _USED_BY.items() if self.objective not in users}

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        if unused := self.unused_keys & self.model_fields_set:
            raise ValueError(f"{min(unused)} does nothing with the objective {self.objective}")
        if {"steps", "epochs"} <= self.model_fields_set:
            raise ValueError("give steps or epochs, not both")
        if self.objective == "grpo" and self.group_size == 1:
            raise ValueError("grpo compares replies, so group_size must be at least 2")
        return self

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.workers and self.workers[0] > self.workers[1]:
            raise ValueError("workers is a number, or MIN:MAX with the smaller first")
        return self


class EvalSection(Settings):
    files: Strings = Field(default_factory=list)  # scored on each checkpoint


class Stage(Section):
    """A run that starts from the one before it."""

    data: DataSection = DataSection()
    model: ModelSection = ModelSection()
    train: TrainSection

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if others := self.model.model_fields_set - {"lora", "rope_theta", "rope_scaling"}:
            raise ValueError(f"a stage starts from the one before it: remove model.{min(others)}")
        return self


def _with_objectives(stages: Any) -> Any:
    """A stage's objective is by default its name."""
    if not (isinstance(stages, dict) and all(isinstance(stage, dict) for stage in stages.values())):
        return stages
    return {
        name: stage | {"train": {"objective": name} | train if isinstance(train, dict) else train}
        for name, stage in stages.items()
        for train in [stage.get("train", {})]
    }


class Config(Section):
    run: RunSection
    tokenizer: TokenizerSection = TokenizerSection()
    data: DataSection = DataSection()
    model: ModelSection = ModelSection()
    train: TrainSection = TrainSection()
    stages: Annotated[
        dict[Annotated[str, Field(pattern=r"^\w[\w-]*$")], Stage], BeforeValidator(_with_objectives)
    ] = Field(default_factory=dict)
    eval: EvalSection = EvalSection()

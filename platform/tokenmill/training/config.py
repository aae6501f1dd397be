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
from tokenmill.data.options import BuildOptions, Strings
from tokenmill.evaluation.settings import Settings
from tokenmill.model.config import RopeScaling
from tokenmill.ranges import parse_range
from tokenmill.text.tokenizer_training import Algorithm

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
    mix: dict[str, PositiveFloat] = Field(
        default_factory=dict
    )  # folders of shards, with their weights
    inputs: Strings = Field(default_factory=list)
    cache_gb: NonNegativeFloat = DEFAULT_CACHE_GB

    @model_validator(mode="after")
    def _check_mix(self) -> Self:
        if self.mix and (self.path or self.inputs):
            raise ValueError("mix takes the place of path and inputs: remove those")
        return self


class ModelSection(Section):
    init: str | None = None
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


def _worker_range(value: Any) -> Any:
    return parse_range(value) if isinstance(value, str | int) else value


class TrainSection(Section):
    """A default of 0 is derived from the model's size."""

    objective: Literal["pretrain"] = "pretrain"
    seed: NonNegativeInt = 0
    steps: PositiveInt = 0
    sequence_length: Annotated[int, Field(ge=2)] = 0
    batch_size: PositiveInt = 0  # rows, over all workers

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

    workers: Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_worker_range)] | None = (
        None
    )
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

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.workers and self.workers[0] > self.workers[1]:
            raise ValueError("workers is a number, or MIN:MAX with the smaller first")
        return self


class EvalSection(Settings):
    files: Strings = Field(default_factory=list)  # scored on each checkpoint


class Config(Section):
    run: RunSection
    tokenizer: TokenizerSection = TokenizerSection()
    data: DataSection = DataSection()
    model: ModelSection = ModelSection()
    train: TrainSection = TrainSection()
    eval: EvalSection = EvalSection()

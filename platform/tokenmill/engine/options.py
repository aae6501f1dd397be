"""How an engine is set up."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from tokenmill.errors import UserError

CPU_KV_SHARE, GPU_KV_SHARE = 0.4, 0.8  # of the memory that the weights leave
GPU_WORKSPACE = 1.5e9  # for packing the head, and then for logits and graphs


class EngineOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    quantize: Literal["int8", "int4"] | None = None
    kv_dtype: Literal["float32", "float16", "bfloat16", "int8"] | None = None
    # "lookup", "off" or a draft MODEL. None: lookup on a CPU; on a GPU, steps overlap instead.
    speculate: Annotated[str, Field(min_length=1)] | None = None
    device: Literal["cpu", "cuda"] | None = None  # None: a GPU if there is one
    tensor_parallel: PositiveInt = 1
    threads: PositiveInt | None = None  # None: every core
    kv_tokens: PositiveInt | None = None  # None: from the free memory
    memory_share: Annotated[float, Field(gt=0, le=1)] = 1  # of a machine that replicas share
    step_tokens: Annotated[int, Field(ge=1, le=1 << 16)] = 512
    max_sequences: PositiveInt = 128
    adapters: dict[Annotated[str, Field(min_length=1)], str] = {}  # by the name that requests give

    @property
    def draft(self) -> str | None:
        return None if self.speculate in ("lookup", "off") else self.speculate

    def uses_gpu(self, gpus: int) -> bool:
        """Given how many there are."""
        if self.device == "cuda" and not gpus:
            raise UserError("there is no GPU here: drop --device cuda")
        if self.device != "cpu" and 0 < gpus < self.tensor_parallel:
            raise UserError(f"--tensor-parallel {self.tensor_parallel} needs more than {gpus} GPUs")
        return gpus > 0 and self.device != "cpu"

"""How an engine is sized."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from tokenmill.errors import UserError


class EngineOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    quantize: Literal["int8"] | None = None
    device: Literal["cpu", "cuda"] | None = None  # None: a GPU if there is one
    threads: PositiveInt | None = None  # None: every core
    kv_tokens: PositiveInt | None = None  # None: from the free memory
    memory_share: Annotated[float, Field(gt=0, le=1)] = 1  # of a machine that replicas share
    step_tokens: PositiveInt = 512
    max_sequences: PositiveInt = 128

    def uses_gpu(self, has_gpu: bool) -> bool:
        if self.device == "cuda" and not has_gpu:
            raise UserError("there is no GPU here: drop --device cuda")
        gpu = has_gpu and self.device != "cpu"
        if gpu and self.quantize:
            raise UserError("int8 runs on the CPU only: drop --quantize, or add --device cpu")
        return gpu

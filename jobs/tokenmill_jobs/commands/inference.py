"""The verbs that use a model without a service."""

from typing import Annotated, Literal

from typer import Option

from tokenmill.errors import checked
from tokenmill_jobs.commands.arguments import (
    Device,
    Json,
    KvDtype,
    Model,
    Quantize,
    Speculate,
    TensorParallel,
)


def generate(
    model: Model,
    prompt: str,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_tokens: Annotated[int | None, Option(help="By default 128, or what fits.")] = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    quantize: Quantize = None,
    kv_dtype: KvDtype = None,
    speculate: Speculate = None,
    device: Device = None,
    tensor_parallel: TensorParallel = 1,
    as_json: Json = False,
) -> None:
    """Continue a prompt."""
    from tokenmill import load
    from tokenmill.engine.request import SamplingParams
    from tokenmill_jobs.generate_job import print_continuation

    params = checked(
        SamplingParams,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    loaded = load(
        model,
        quantize=quantize,
        kv_dtype=kv_dtype,
        speculate=speculate,
        device=device,
        tensor_parallel=tensor_parallel,
        max_sequences=1,
    )
    print_continuation(loaded, prompt, chat, params.model_dump(exclude_none=True), as_json)


def export(
    model: Model,
    file_format: Annotated[Literal["gguf"], Option("--format")] = "gguf",
    out: Annotated[str | None, Option(help="By default, the model's name, here.")] = None,
    weight_type: Annotated[
        Literal["f32", "f16", "bf16", "q8_0"] | None,
        Option("--type", help="By default, the weights keep their own."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model as one file for llama.cpp."""
    from tokenmill.checkpoint.folder import ModelFolder
    from tokenmill.checkpoint.gguf_file import export_gguf
    from tokenmill.storage import Location
    from tokenmill_jobs.console import print_result

    target = Location.of(out or f"{Location.of(model).name}.{file_format}")
    export_gguf(ModelFolder.open(model), target, weight_type)
    print_result({"file": str(target), "bytes": target.info().size}, as_json)

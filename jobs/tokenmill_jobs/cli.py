"""The `tokenmill` command. Each verb imports what it needs, so that help is instant."""

import enum
import io
import itertools
import os
import shutil
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from tokenmill.errors import JobFailed, UserError, checked

app = typer.Typer(
    help="From raw text to a served language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data = typer.Typer(help="Build and inspect token shards.", no_args_is_help=True)


class Quantization(enum.StrEnum):
    int8 = "int8"


class Device(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"


Model = Annotated[str, Argument(help="A checkpoint folder, a run folder or a Hub id.")]
Inputs = Annotated[list[str], Argument(help="Text or JSON Lines files, folders or globs.")]
ConfigName = Annotated[str, Argument(help="A YAML file, or a preset such as tiny.")]
Overrides = Annotated[list[str] | None, Argument(help="Settings such as train.steps=100.")]
Out = Annotated[str, Option(help="The folder to write.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Host = Annotated[str, Option(help="Beyond loopback, an API key is required.")]
Port = Annotated[int, Option(min=1, max=65535)]
ApiKey = Annotated[str | None, Option(envvar="TOKENMILL_API_KEY", help="Require this bearer key.")]
Quantize = Annotated[Quantization | None, Option(help="Round the weights, for speed on a CPU.")]
OnDevice = Annotated[Device | None, Option(help="By default, a GPU if there is one.")]


@app.command()
def demo(overrides: Overrides = None) -> None:
    """Train a small model on Python's own source, serve it and stream a completion."""
    from tokenmill_jobs.demo import run_demo

    on_path = shutil.which("tokenmill") == os.path.abspath(sys.argv[0])
    run_demo("tokenmill" if on_path else os.path.relpath(sys.argv[0]), overrides or [])


@app.command()
def run(
    recipe: ConfigName,
    overrides: Overrides = None,
    serve: Annotated[bool, Option("--serve", help="Then serve the model.")] = False,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: ApiKey = None,
    as_json: Json = False,
) -> None:
    """Run a recipe from text to a model, skipping stages whose inputs are unchanged."""
    from tokenmill_jobs.config_files import load_config
    from tokenmill_jobs.console import print_result
    from tokenmill_jobs.launcher import Launcher
    from tokenmill_jobs.recipe import run_recipe
    from tokenmill_jobs.serve_job import Endpoint, running_service, serve_until_stopped

    config, endpoint = load_config(recipe, overrides or []), Endpoint(host, port, api_key)
    if serve:
        endpoint.check()
    with Launcher() as launcher:
        print_result({"checkpoint": str(run_recipe(launcher, config))}, as_json)
        if serve:
            serve_until_stopped(running_service(launcher, config.run.dir, endpoint))


@app.command()
def tokenizer(inputs: Inputs, out: Out, vocab_size: int = 32_768, as_json: Json = False) -> None:
    """Train a byte-level BPE tokenizer."""
    from tokenmill.data.sources import find_sources
    from tokenmill.data.vocabulary import build_tokenizer
    from tokenmill.storage import Location
    from tokenmill_jobs.console import print_result

    folder = Location.of(out)
    manifest = build_tokenizer(find_sources(inputs, exclude=folder), vocab_size, folder)
    print_result({"tokenizer": str(folder), "vocab_size": manifest.vocab_size}, as_json)


@data.command()
def build(
    inputs: Inputs,
    tokenizer: Annotated[str, Option(help="A tokenizer folder, or any MODEL.")],
    out: Out,
    validation_fraction: float = 0.01,
    as_json: Json = False,
) -> None:
    """Tokenize files into Arrow shards, with a validation split."""
    from tokenmill.checkpoint.folder import find_model
    from tokenmill.data.build import build_shards
    from tokenmill.data.inspection import summarize
    from tokenmill.data.sources import find_sources
    from tokenmill.storage import Location
    from tokenmill.text.tokenizer import Tokenizer
    from tokenmill_jobs.console import print_result
    from tokenmill_jobs.data_job import on_ray
    from tokenmill_jobs.launcher import Launcher

    folder = Location.of(out)
    sources = find_sources(inputs, exclude=folder)
    encoder = Tokenizer.load(find_model(tokenizer, weights=False))
    with Launcher() as launcher:
        manifest = build_shards(sources, encoder, folder, validation_fraction, on_ray(launcher))
    print_result(summarize(manifest), as_json)


@data.command()
def inspect(
    folder: str,
    show: Annotated[int, Option(min=0, help="Decode this many documents.")] = 0,
    as_json: Json = False,
) -> None:
    """Count what a shard set holds, and show which tokens are learned."""
    from tokenmill.data.inspection import decoded_rows, summarize
    from tokenmill.data.shards import DataManifest
    from tokenmill.storage import Location
    from tokenmill_jobs.console import print_result, print_rows

    manifest = DataManifest.read(Location.of(folder))
    rows = list(itertools.islice(decoded_rows(Location.of(folder), manifest), show))
    print_result(summarize(manifest) | ({"rows": rows} if as_json else {}), as_json)
    if not as_json:
        print_rows(rows)


@app.command()
def train(config: ConfigName, overrides: Overrides = None, as_json: Json = False) -> None:
    """Train on shards. The same command resumes."""
    from tokenmill.training.plan import plan_run
    from tokenmill_jobs.config_files import load_config
    from tokenmill_jobs.console import print_result
    from tokenmill_jobs.launcher import Launcher
    from tokenmill_jobs.train_job import run_training

    plan = plan_run(load_config(config, overrides or []))
    with Launcher() as launcher:
        print_result({"checkpoint": str(run_training(launcher, plan))}, as_json)


@app.command()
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
    device: OnDevice = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt."""
    from tokenmill.engine.options import EngineOptions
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
    options = checked(EngineOptions, quantize=quantize, device=device)
    print_continuation(model, prompt, chat, params, options, as_json)


@app.command()
def serve(
    model: Model,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    replicas: Annotated[str, Option(metavar="MIN:MAX")] = "1",
    quantize: Quantize = None,
    api_key: ApiKey = None,
    device: OnDevice = None,
    kv_tokens: Annotated[int | None, Option(help="KV cache size. By default, from memory.")] = None,
    step_tokens: Annotated[int, Option(help="The most tokens computed in one step.")] = 512,
) -> None:
    """Serve a model behind the OpenAI API, until SIGTERM or Ctrl-C."""
    from tokenmill.engine.options import EngineOptions
    from tokenmill_jobs.launcher import Launcher
    from tokenmill_jobs.serve_job import (
        Endpoint,
        parse_replicas,
        running_service,
        serve_until_stopped,
    )

    options = checked(
        EngineOptions,
        quantize=quantize,
        device=device,
        kv_tokens=kv_tokens,
        step_tokens=step_tokens,
    )
    endpoint = Endpoint(host, port, api_key)
    with Launcher() as launcher:
        serve_until_stopped(
            running_service(launcher, model, endpoint, parse_replicas(replicas), options)
        )


app.add_typer(data, name="data")


@app.callback()
def _before_any_command(context: typer.Context) -> None:
    from tokenmill_jobs.console import show_logs
    from tokenmill_jobs.launcher import interrupt, on_stop_signals

    show_logs()
    context.with_resource(on_stop_signals(interrupt))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (UserError, OSError, JobFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, JobFailed) else 2)

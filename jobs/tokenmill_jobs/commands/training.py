"""The verbs that lead from text to a model."""

import itertools
import os
import shutil
import sys
from typing import Annotated

from typer import Option

from tokenmill_jobs.commands.arguments import (
    ApiKeys,
    ConfigName,
    Host,
    Inputs,
    Json,
    Out,
    Overrides,
    Port,
    given_keys,
)


def demo(overrides: Overrides = None) -> None:
    """Train a small model on Python's own source, serve it and stream a completion."""
    from tokenmill_jobs.demo import run_demo

    on_path = shutil.which("tokenmill") == os.path.abspath(sys.argv[0])
    run_demo("tokenmill" if on_path else os.path.relpath(sys.argv[0]), overrides or [])


def run(
    recipe: ConfigName,
    overrides: Overrides = None,
    serve: Annotated[bool, Option("--serve", help="Then serve the model.")] = False,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_keys: ApiKeys = None,
    as_json: Json = False,
) -> None:
    """Run a recipe from text to a model, skipping stages whose inputs are unchanged."""
    from tokenmill_jobs.config_files import load_config
    from tokenmill_jobs.console import print_result
    from tokenmill_jobs.endpoint import Endpoint
    from tokenmill_jobs.launcher import Launcher
    from tokenmill_jobs.recipe import run_recipe
    from tokenmill_jobs.serve_job import running_service, serve_until_stopped

    config, endpoint = (
        load_config(recipe, overrides or []),
        Endpoint(host, port, given_keys(api_keys)),
    )
    if serve:
        endpoint.check()
    with Launcher() as launcher:
        print_result({"checkpoint": str(run_recipe(launcher, config))}, as_json)
        if serve:
            serve_until_stopped(running_service(launcher, config.run.dir, endpoint))


def tokenizer(inputs: Inputs, out: Out, vocab_size: int = 32_768, as_json: Json = False) -> None:
    """Train a byte-level BPE tokenizer."""
    from tokenmill.data.sources import find_sources
    from tokenmill.data.vocabulary import build_tokenizer
    from tokenmill.storage import Location
    from tokenmill_jobs.console import print_result

    folder = Location.of(out)
    manifest = build_tokenizer(find_sources(inputs, exclude=folder), vocab_size, folder)
    print_result({"tokenizer": str(folder), "vocab_size": manifest.vocab_size}, as_json)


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

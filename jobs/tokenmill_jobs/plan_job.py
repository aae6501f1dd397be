"""Works out and shows what a config or a model would take."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from tokenmill.checkpoint.folder import find_model, read_shape
from tokenmill.data.shards import TOKENIZER_FOLDER
from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.planning.forecast import describe, forecast_serving, forecast_training
from tokenmill.planning.gpus import gpu_named
from tokenmill.planning.memory import Job
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.config import Config
from tokenmill.training.plan import check_start, resolve_sizes
from tokenmill.training.sizing import Examples
from tokenmill.training.tuning import examples_in, read_mixture
from tokenmill_jobs.config_files import is_config, load_config
from tokenmill_jobs.console import print_result, print_table

log = logging.getLogger(__name__)

_SUPPOSED = Examples(10_000, 1024, 1024)


def read_target(target: str, overrides: Sequence[str]) -> tuple[Config, ModelConfig | None]:
    """A config, and the shape of the model that it starts from."""
    if is_config(target):
        config = load_config(target, overrides)
    else:
        config = load_config(None, overrides, model={"init": target})
    if (init := config.model.init) is None:
        return config, None
    file = Location.of(init) if init.endswith(".json") else find_model(init, False) / "config.json"
    if not file.exists():
        raise UserError(f"{init} is not a config, a model with a config.json, or such a file")
    return config, read_shape(file)


def forecast(
    config: Config, base: ModelConfig | None, gpus: Sequence[str], request_tokens: int
) -> dict[str, Any]:
    check_start(config)
    examples = _examples(config)
    model, train, lora = resolve_sizes(config, base, 0 if base else _vocab_size(config), examples)
    each = (
        train.sequence_length
        if train.objective == "pretrain"
        else examples.tokens * train.group_size * train.passes
    )
    job = Job(model, train, lora, round(train.steps * train.batch_size * each))
    return describe(job) | {
        "gpus": {
            gpu.name: {
                "training": forecast_training(job, gpu),
                "serving": forecast_serving(model, gpu, min(request_tokens, model.context)),
            }
            for gpu in map(gpu_named, gpus)
        }
    }


def _examples(config: Config) -> Examples:
    if config.train.objective == "pretrain":
        return _SUPPOSED
    if config.data.path or config.data.mix:
        return examples_in(read_mixture(config.data, config.train.objective))
    log.warning("With no data.path, supposing %d examples of %d tokens", *_SUPPOSED[:2])
    return _SUPPOSED


def _vocab_size(config: Config) -> int:
    shards = config.data.path or next(iter(config.data.mix), None)
    if shards and (folder := Location.of(shards) / TOKENIZER_FOLDER).exists():
        return Tokenizer.load(folder).vocab_size
    if config.tokenizer.path:
        return Tokenizer.load(find_model(config.tokenizer.path, weights=False)).vocab_size
    return config.tokenizer.vocab_size


def print_plan(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report), flush=True)
        return
    totals = {key: value for key, value in report.items() if isinstance(value, int)}
    memory = _gigabytes(totals.pop("cpu_worker_bytes"))
    print_result(totals | {"FLOPs (6ND)": f"{report['flops']:.3g}", "a CPU worker": memory}, False)
    for part, lines in (("training", _training_lines), ("serving", _serving_lines)):
        columns = [lines(gpu[part]) for gpu in report["gpus"].values()]
        titles = dict.fromkeys(title for column in columns for title in column)
        print()
        rows = ([title, *(column.get(title, "") for column in columns)] for title in titles)
        print_table([part.capitalize(), *report["gpus"]], rows)
    for part in filter(report.get, ("rehearsal", "sweep")):
        print(f"\n{part.capitalize()}")
        print_result({k: v for k, v in report[part].items() if not isinstance(v, list)}, False)


def _training_lines(training: dict[str, Any]) -> dict[str, str]:
    advice = training["recommended"] or {}
    return {
        "GPUs": f"{training['workers']:,}",
        "fits as configured": "yes" if training["fits_as_configured"] else "no",
        **({} if advice else {"fits otherwise": "no: add GPUs"}),
        **{f"advised train.{key}": str(value).lower() for key, value in advice.items()},
        **{
            f"memory at stage {stage}": _gigabytes(size)
            for stage, size in training["memory_bytes_by_stage"].items()
        },
        "GPUs that train.batch_size keeps busy": f"{training['busy_share']:.0%}",
        "ZeRO has each GPU send": f"{_gigabytes(training['link_bytes_per_s'])}/s",
        "tokens/s": f"{training['tokens_per_s']:,} at {training['assumed_mfu']:.0%} MFU",
        "hours": f"{training['hours']:,.2f}",
        "cost": f"${training['dollars']:,.2f} at ${training['dollars_per_gpu_hour']:.2f}/h",
    }


def _serving_lines(serving: dict[str, Any] | None) -> dict[str, str]:
    if serving is None:
        return {"GPUs for a replica": "it does not fit in 16 bits"}
    return {
        "GPUs for a replica": str(serving["tensor_parallel"]),
        f"requests of {serving['request_tokens']:,} tokens at once": str(serving["concurrency"]),
        "tokens/s for one user, at most": f"{serving['tokens_per_s_alone']:,}",
        "tokens/s for all, at most": f"{serving['tokens_per_s_in_all']:,}",
    }


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"

"""The verbs that say what a run will cost, and how good a model is."""

import logging
from typing import Annotated

from typer import Argument, Option

from tokenmill.errors import UserError, checked
from tokenmill_jobs.commands.arguments import (
    Cluster,
    Detach,
    Device,
    Json,
    Judge,
    JudgeKey,
    KvDtype,
    Limit,
    Overrides,
    Quantize,
    TaskKind,
    TensorParallel,
    Tolerance,
    is_for_cluster,
)

log = logging.getLogger(__name__)

Shots = Annotated[int, Option(help="Show each file's first rows as examples, and skip them.")]
Chat = Annotated[bool | None, Option(help="Put questions as chats. By default, to an assistant.")]
MaxTokens = Annotated[int | None, Option(help="Of a reply. By default, as suits the task.")]
Window = Annotated[int, Option(help="The tokens that are read at once, for perplexity.")]
Encoding = Annotated[str | None, Option(help="Of files in a code page such as cp1251.")]
Key = Annotated[str | None, Option(envvar="TOKENMILL_EVAL_KEY", help="For a model's URL.")]


def plan(
    target: Annotated[str, Argument(help="A config, a preset, a MODEL or its config.json.")],
    overrides: Overrides = None,
    gpus: Annotated[
        list[str] | None,
        Option("--gpu", help="Such as A100, or H100=2.50 with its hourly price. May be repeated."),
    ] = None,
    request_tokens: Annotated[int, Option(min=2, help="A served prompt with its answer.")] = 2048,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Run a few steps, a save, a reload and an evaluation.")
    ] = False,
    sweep: Annotated[
        bool, Option("--sweep", help="Predict its loss from a ladder of smaller runs.")
    ] = False,
    ladder: Annotated[str | None, Option(help="The sweep's sizes, such as 2,4,6.")] = None,
    ladder_tokens: Annotated[
        int | None, Option(min=1, help="The longest of the sweep's runs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what a model will take to train and to serve. It needs no weights and no GPU."""
    from tokenmill_jobs import plan_job

    if (ladder or ladder_tokens) and not sweep:
        raise UserError("--ladder and --ladder-tokens belong to --sweep: add that")
    config, base = plan_job.read_target(target, overrides or [])
    report = plan_job.forecast(config, base, gpus or ["H100", "A100"], request_tokens)
    if rehearse or sweep:
        from tokenmill.training.plan import plan_run
        from tokenmill_jobs.launcher import Launcher
        from tokenmill_jobs.recipe import with_shards
        from tokenmill_jobs.rehearsal import run_rehearsal
        from tokenmill_jobs.sweep_job import run_sweep

        with Launcher() as launcher:
            config = with_shards(launcher, config)
            if rehearse:
                report["rehearsal"] = run_rehearsal(launcher, plan_run(config))
            if sweep:
                report["sweep"] = run_sweep(launcher, config, ladder, ladder_tokens)
    plan_job.print_plan(report, as_json)


def evaluate(
    model: Annotated[str, Argument(help="A MODEL, or a URL with any #NAME of a model there.")],
    files: Annotated[list[str], Argument(help="Tasks: files, folders or globs.")],
    limit: Limit = None,
    out: Annotated[str | None, Option(help="For the results. By default, under evals/.")] = None,
    kind: TaskKind = None,
    shots: Shots = 0,
    chat: Chat = None,
    max_tokens: MaxTokens = None,
    window: Window = 2048,
    encoding: Encoding = None,
    shards: Annotated[
        list[str] | None, Option(help="Look for the rows in these, not in the model's own.")
    ] = None,
    scan_tokens: Annotated[int, Option(min=0, help="How far to look in them.")] = 200_000_000,
    each_checkpoint: Annotated[
        bool, Option("--each-checkpoint", help="Score all of a run's, into its folder.")
    ] = False,
    judge: Judge = None,
    api_key: Key = None,
    judge_key: JudgeKey = None,
    quantize: Quantize = None,
    kv_dtype: KvDtype = None,
    device: Device = None,
    tensor_parallel: TensorParallel = 1,
    cluster: Cluster = None,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Score a model on tasks. Each file's fields tell its kind."""
    given = dict(locals())
    from tokenmill.engine.options import EngineOptions
    from tokenmill.evaluation.settings import Settings
    from tokenmill_jobs.eval_job import Exam, evaluate_run, print_scores

    asking = {"chat": chat, "max_tokens": max_tokens, "window": window}
    settings = checked(Settings, kind=kind, limit=limit, shots=shots, encoding=encoding, **asking)
    rounding = {"quantize": quantize, "kv_dtype": kv_dtype}
    engine = checked(EngineOptions, device=device, tensor_parallel=tensor_parallel, **rounding)
    exam = Exam(files, settings, engine, api_key, judge, judge_key, shards or [], scan_tokens)
    if each_checkpoint and out:
        raise UserError("--each-checkpoint writes into the run's folder: drop --out")
    if is_for_cluster(cluster, detach):
        from tokenmill_jobs.cluster.submission import check_spelling, run_on

        if api_key or judge_key:
            log.warning("Keys are not sent to a cluster: the job reads its own environment's")
        check_spelling([*files, *(shards or [])])
        stays_here = {"cluster": None, "detach": False, "api_key": None, "judge_key": None}
        run_on(cluster, "eval", given | stays_here, None, detach)
        return
    report = evaluate_run(model, exam) if each_checkpoint else exam.sit(model, out).report()
    print_scores(report, as_json)


def compare(
    a: Annotated[str, Argument(help="The baseline: a folder of results, a MODEL or a URL.")],
    b: Annotated[str, Argument(help="The candidate, likewise.")],
    files: Annotated[list[str] | None, Argument(help="Tasks, for a MODEL or a URL.")] = None,
    tolerance: Tolerance = 0,
    limit: Limit = None,
    kind: TaskKind = None,
    shots: Shots = 0,
    chat: Chat = None,
    max_tokens: MaxTokens = None,
    window: Window = 2048,
    encoding: Encoding = None,
    judge: Judge = None,
    api_key: Key = None,
    judge_key: JudgeKey = None,
    quantize: Quantize = None,
    device: Device = None,
    tensor_parallel: TensorParallel = 1,
    as_json: Json = False,
) -> None:
    """Compare two models row by row. It exits with 1 if B is worse on a task."""
    from tokenmill.engine.options import EngineOptions
    from tokenmill.evaluation.settings import Settings
    from tokenmill_jobs.compare_job import compare_models, end_with
    from tokenmill_jobs.eval_job import Exam

    asking = {"chat": chat, "max_tokens": max_tokens, "window": window}
    settings = checked(Settings, kind=kind, limit=limit, shots=shots, encoding=encoding, **asking)
    engine = checked(
        EngineOptions, quantize=quantize, device=device, tensor_parallel=tensor_parallel
    )
    exam = Exam(files or [], settings, engine, api_key, judge, judge_key)
    end_with(compare_models(a, b, exam, tolerance), as_json)

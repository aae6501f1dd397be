"""The verbs that run a service, change its weights and time it."""

import random
from typing import Annotated

from typer import Argument, Option

from tokenmill.errors import UserError, checked
from tokenmill_jobs.commands.arguments import (
    AllowOpen,
    ApiKeys,
    Cluster,
    Detach,
    Device,
    Host,
    Json,
    Judge,
    JudgeKey,
    KvDtype,
    Limit,
    Model,
    Port,
    Quantize,
    Speculate,
    TaskKind,
    TensorParallel,
    Tolerance,
    as_mapping,
    as_range,
    given_keys,
    is_for_cluster,
    replica_range,
)

Url = Annotated[str, Option(help="The service's address.")]
AdminKey = Annotated[
    str | None,
    Option(envvar="TOKENMILL_ADMIN_KEY", help="By default, one that only this user can read."),
]

_LOCAL_SERVICE = "http://127.0.0.1:8000"


def serve(
    model: Model,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_keys: ApiKeys = None,
    admin_key: AdminKey = None,
    allow_open: AllowOpen = False,
    max_requests: Annotated[int | None, Option(min=1, help="Beyond this many, answer 429.")] = None,
    replicas: Annotated[str, Option(metavar="MIN:MAX")] = "1",
    target_requests: Annotated[int, Option(min=1, help="For each replica, when scaling.")] = 32,
    scale_down_after: Annotated[float, Option(min=0, help="Seconds of lower load.")] = 300,
    adapters: Annotated[
        list[str] | None,
        Option(
            "--adapter", metavar="NAME=ADAPTER", help="Also serve a LoRA adapter. May be repeated."
        ),
    ] = None,
    follow: Annotated[bool, Option("--follow", help="Serve each new checkpoint of a run.")] = False,
    state: Annotated[str | None, Option(help="The file that remembers promotions.")] = None,
    quantize: Quantize = None,
    kv_dtype: KvDtype = None,
    speculate: Speculate = None,
    device: Device = None,
    tensor_parallel: TensorParallel = 1,
    kv_tokens: Annotated[int | None, Option(help="KV cache size. By default, from memory.")] = None,
    step_tokens: Annotated[int, Option(help="The most tokens computed in one step.")] = 512,
    cluster: Cluster = None,
    detach: Detach = False,
) -> None:
    """Serve a model behind the OpenAI API. Ctrl-C or SIGTERM ends it."""
    from tokenmill.engine.options import EngineOptions
    from tokenmill_jobs.endpoint import Endpoint
    from tokenmill_jobs.launcher import Launcher
    from tokenmill_serve.settings import Scaling

    options = checked(
        EngineOptions,
        quantize=quantize,
        kv_dtype=kv_dtype,
        speculate=speculate,
        device=device,
        tensor_parallel=tensor_parallel,
        adapters=as_mapping("--adapter", adapters, "support=runs/support"),
        kv_tokens=kv_tokens,
        step_tokens=step_tokens,
    )
    endpoint = Endpoint(host, port, given_keys(api_keys), admin_key, allow_open, max_requests)
    least, most = replica_range(replicas)
    scaling = Scaling(least, most, target_requests, scale_down_after)
    if is_for_cluster(cluster, detach):
        from tokenmill_jobs.cluster.deployment import serve_on
        from tokenmill_serve.arguments import ServiceArguments

        service = ServiceArguments(
            model=model, state=state, follow=follow, scaling=scaling, engine=options
        )
        serve_on(cluster, service, endpoint, detach)
        return
    from tokenmill_jobs.serve_job import running_service, serve_until_stopped

    with Launcher() as launcher:
        serve_until_stopped(
            running_service(launcher, model, endpoint, scaling, options, follow, state)
        )


def promote(
    model: Model,
    gate: Annotated[
        list[str] | None,
        Option(help="Refuse a model that is worse on these files. May be repeated."),
    ] = None,
    limit: Limit = None,
    tolerance: Tolerance = 0,
    judge: Judge = None,
    judge_key: JudgeKey = None,
    kind: TaskKind = None,
    device: Device = None,
    tensor_parallel: TensorParallel = 1,
    url: Url = _LOCAL_SERVICE,
    admin_key: AdminKey = None,
    as_json: Json = False,
) -> None:
    """Put a model into a running service. If it cannot be loaded, the old one stays."""
    from tokenmill.checkpoint.folder import portable_name
    from tokenmill_jobs.admin_job import send_order
    from tokenmill_jobs.console import print_result

    if gate:
        from tokenmill.engine.options import EngineOptions
        from tokenmill.evaluation.settings import Settings
        from tokenmill_jobs.compare_job import promote_through_gate
        from tokenmill_jobs.eval_job import Exam

        engine = checked(EngineOptions, device=device, tensor_parallel=tensor_parallel)
        exam = Exam(
            gate,
            checked(Settings, limit=limit, kind=kind),
            engine,
            judge=judge,
            judge_key=judge_key,
        )
        promote_through_gate(model, exam, tolerance, url, admin_key, as_json)
    elif limit or tolerance or judge or kind or device or tensor_parallel > 1:
        raise UserError("those options belong to a gate: add --gate FILE")
    else:
        print_result(send_order(url, admin_key, "promote", model=portable_name(model)), as_json)


def rollback(url: Url = _LOCAL_SERVICE, admin_key: AdminKey = None, as_json: Json = False) -> None:
    """Return a running service to the model that it had before."""
    from tokenmill_jobs.admin_job import send_order
    from tokenmill_jobs.console import print_result

    print_result(send_order(url, admin_key, "rollback"), as_json)


def bench(
    url: Annotated[str, Argument(help="Such as http://127.0.0.1:8000.")],
    concurrency: Annotated[int, Option(min=1, max=4096)] = 16,
    requests: Annotated[int | None, Option(min=1, help="By default, 4 for each user.")] = None,
    prompt_words: Annotated[str, Option(metavar="MIN:MAX")] = "30:160",
    max_tokens: Annotated[str, Option(metavar="MIN:MAX")] = "32:128",
    text: Annotated[str | None, Option(help="A text file to take prompts from.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message.")] = False,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Ask for full lengths. Not every server can.")
    ] = False,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: Annotated[int | None, Option(help="Repeats the prompts, which may be cached.")] = None,
    model: Annotated[str | None, Option(help="By default, the server's first.")] = None,
    api_key: Annotated[str | None, Option(envvar="TOKENMILL_BENCH_KEY")] = None,
    as_json: Json = False,
) -> None:
    """Time an OpenAI-compatible server."""
    from tokenmill.data.decoding import read_text
    from tokenmill.storage import Location
    from tokenmill_jobs import bench_job
    from tokenmill_jobs.console import console, print_result

    words, lengths = as_range("--prompt-words", prompt_words), as_range("--max-tokens", max_tokens)
    corpus = read_text(Location.of(text)) if text else bench_job.DEFAULT_TEXT
    chance, count = random.Random(seed), requests or 4 * concurrency
    settings = {"temperature": temperature, "top_p": top_p} | (
        {"ignore_eos": True} if ignore_eos else {}
    )
    warm_up, *bodies = (
        bench_job.request_body(prompt, chat, max_tokens=chance.randint(*lengths), **settings)
        for prompt in bench_job.passages(corpus, count + 1, words, chance)
    )
    bench_job.send_all(url, [warm_up], 1, model, api_key)
    console.print(f"Sending {count} requests, {concurrency} at a time")
    answers = bench_job.send_all(url, bodies, concurrency, model, api_key)
    print_result(bench_job.summarize(answers), as_json)

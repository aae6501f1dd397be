"""What is checked on a cluster before a command is submitted: its paths, and that it can fit."""

import os
from typing import Any

from tokenmill.checkpoint.folder import find_model, portable_name
from tokenmill.data.sources import find_sources
from tokenmill.errors import UserError, checked
from tokenmill.evaluation.settings import Settings
from tokenmill.evaluation.subject import is_url, open_subject
from tokenmill.storage import Location
from tokenmill.training.config import ON_POLICY, Config
from tokenmill.training.plan import plan_run
from tokenmill.training.resume import check_resume
from tokenmill_jobs.cluster.order import Order
from tokenmill_jobs.crew import Nodes, check_room, possible_nodes
from tokenmill_jobs.eval_job import Exam
from tokenmill_jobs.launcher import Launcher
from tokenmill_jobs.recipe import check_recipe
from tokenmill_serve.arguments import ServiceArguments


def check_order(order: Order) -> dict[str, Any]:
    """Says where it `writes`, and what its driver `needs`."""
    checks = {"data build": _build, "eval": _evaluation, "serve": _service}
    with Launcher() as launcher:
        launcher.start()
        nodes = possible_nodes()
    try:
        return checks.get(order.command, _training)(order, nodes)
    except UserError as error:
        if order.folder or "relative" in str(error):
            raise
        raise UserError(f"{error}. It does not share your working directory") from None


def _output(order: Order, name: str | None, key: str) -> str:
    if not (order.folder or os.path.isabs(name or "") or "://" in (name or "")):
        raise UserError(
            f"{key} is relative, and your working directory is not shared: name a folder that "
            "every node has, or one on s3:// or gs://"
        )
    folder = Location.of(name or ".")
    # Where a folder would be made, so that none is.
    parent = folder
    while parent.is_local and not parent.exists():
        parent = parent.parent
    (probe := parent / f".tokenmill-{os.getpid()}").write(b"")
    probe.delete()
    return str(folder)


def _training(order: Order, nodes: Nodes) -> dict[str, Any]:
    config = Config.model_validate(order.config)
    run = _output(order, config.run.dir, "run.dir")
    check_recipe(config)
    if order.command == "train" or config.train.objective in ON_POLICY or not config.data.inputs:
        check_resume(plan_run(config))
    else:
        find_sources(config.data.inputs, exclude=Location.of(run))
        _output(order, config.data.path or run, "data.path")
        for model in filter(None, [config.model.init, config.tokenizer.path]):
            find_model(model, weights=False)
    for train in (config.train, *(stage.train for stage in config.stages.values())):
        check_room("train.workers", train.workers[0] if train.workers else 1, train.device, nodes)
    return {"writes": run}


def _build(order: Order, nodes: Nodes) -> dict[str, Any]:
    options = order.options
    out = _output(order, options["out"], "--out")
    find_sources([*options["inputs"], *(options["exclude_overlap"] or [])])
    find_model(options["tokenizer"], weights=False)
    check_room("--workers", 1, "cpu", nodes)
    return {"writes": out}


def _evaluation(order: Order, nodes: Nodes) -> dict[str, Any]:
    options, needs = order.options, dict[str, int]()
    model, gpus = options["model"], options["tensor_parallel"]
    written = model if options["each_checkpoint"] else options["out"] or "evals"
    out = _output(order, written, "the folder for results (--out)")
    settings = checked(Settings, **{key: options[key] for key in Settings.model_fields})
    if Exam(options["files"], settings, judge=options["judge"]).tasks and not is_url(model):
        open_subject(model)
        on_gpus = check_room("--tensor-parallel", 1, options["device"], nodes, gpus)
        needs = {"entrypoint_num_gpus": gpus} if on_gpus else {"entrypoint_num_cpus": 1}
    return {"writes": f"{out} ({model})", "needs": needs}


def _service(order: Order, nodes: Nodes) -> dict[str, Any]:
    from tokenmill_jobs.serve_job import share_out
    from tokenmill_serve.startup import check_service

    given = ServiceArguments.model_validate(order.options)
    scaling, state = given.scaling, given.state and str(Location.of(given.state))
    if given.state:
        _output(order, os.path.dirname(given.state), "--state")
    _, engine = check_service(given.model, None, given.follow, given.engine)
    check_room("--replicas", max(scaling.least, 1), engine.device, nodes, engine.tensor_parallel)
    resources, engine = share_out(engine, scaling, nodes)
    found = {"model": portable_name(given.model), "state": state, "cpus": resources["num_cpus"]}
    return {"arguments": found | {"engine": engine.model_dump()}}

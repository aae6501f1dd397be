"""The verb that prints Kubernetes manifests."""

import json
from typing import Annotated, Literal

from typer import Argument, Option

from tokenmill.errors import UserError
from tokenmill_jobs.commands.arguments import Json, Overrides, Quantize, as_mapping, replica_range


def k8s(
    target: Annotated[
        str | None, Argument(help="A recipe or preset to run, or a MODEL to serve.")
    ] = None,
    overrides: Overrides = None,
    setup: Annotated[
        bool, Option("--setup", help="Print what a namespace needs once, and no workload.")
    ] = False,
    image: Annotated[
        str | None, Option(envvar="TOKENMILL_IMAGE", help="As built from k8s/Dockerfile.")
    ] = None,
    name: Annotated[str | None, Option(help="By default, after the run or the model.")] = None,
    namespace: str = "tokenmill",
    storage: Annotated[
        str, Option(help="Where relative paths begin: the shared volume, or s3:// or gs://.")
    ] = "/shared",
    device: Annotated[
        Literal["cpu", "cuda"] | None, Option(help="By default train.device, or else cuda.")
    ] = None,
    gpu: Annotated[str | None, Option(help="The kind to size for. By default, H100.")] = None,
    gpus_per_node: Annotated[int, Option(min=1, help="The most that one pod may take.")] = 8,
    node_selector: Annotated[
        list[str] | None,
        Option(metavar="LABEL=VALUE", help="Of the workers' nodes. May be repeated."),
    ] = None,
    spot: Annotated[bool, Option("--spot", help="Put the workers on spot nodes.")] = False,
    like: Annotated[
        str | None, Option(help="A MODEL or config.json to size by, if only pods can read yours.")
    ] = None,
    queue: Annotated[str | None, Option(help="A job waits in this Kueue LocalQueue.")] = None,
    replicas: Annotated[str | None, Option(metavar="MIN:MAX", help="By default, 1:4.")] = None,
    request_tokens: Annotated[
        int | None, Option(min=2, help="A served prompt with its answer. By default, 2,048.")
    ] = None,
    quantize: Quantize = None,
    follow: Annotated[bool, Option("--follow", help="Serve each new checkpoint of a run.")] = False,
    as_json: Json = False,
) -> None:
    """Print Kubernetes manifests for a recipe or a model. They are sized as `plan` advises."""

    from tokenmill.planning.gpus import gpu_named
    from tokenmill_jobs.config_files import is_config, load_config
    from tokenmill_jobs.kubernetes.job import job_objects
    from tokenmill_jobs.kubernetes.service import service_objects
    from tokenmill_jobs.kubernetes.site import Site, check_name, name_after
    from tokenmill_jobs.kubernetes.templates import common_objects
    from tokenmill_jobs.kubernetes.writing import as_yaml

    def site_for(device: str | None) -> Site:
        if gpu and device == "cpu":
            raise UserError(f"--gpu {gpu} does nothing on the device cpu: drop one of them")
        selector = as_mapping("--node-selector", node_selector, "pool=h100")
        kind = None if device == "cpu" else gpu_named(gpu or "H100")
        return Site(namespace, storage, image, kind, spot, selector)

    if setup == (target is not None):
        raise UserError("give a recipe, a MODEL or --setup: one of them")
    name = name and check_name("--name", name)
    if target is None:
        objects = common_objects(Site(namespace, storage))
    elif is_config(target):
        if replicas or request_tokens or quantize or follow:
            raise UserError(
                "--replicas, --request-tokens, --quantize and --follow are for a MODEL, and "
                f"{target} is a recipe"
            )
        config = load_config(target, overrides or [])
        name = name or name_after("train", config.run.dir)
        site = site_for(device or config.train.device)
        queue = queue and check_name("--queue", queue)
        objects = job_objects(config, name, site, like, gpus_per_node, queue)
    else:
        if overrides or queue:
            raise UserError(f"settings and --queue are for a recipe, and {target} is not one")
        counts = replica_range(replicas or "1:4")
        placed = name or name_after("serve", target), site_for(device), like, gpus_per_node
        objects = service_objects(target, *placed, counts, request_tokens or 2048, quantize, follow)
    listing = {"apiVersion": "v1", "kind": "List", "items": objects}
    print(json.dumps(listing) if as_json else as_yaml(*objects).rstrip("\n"), flush=True)

"""Writes shards on Ray Data: one task for each bundle of files."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from tokenmill.data.build import Bundle, BundleResult, MapBundles, ShardWriter
from tokenmill.errors import UserError
from tokenmill_jobs.console import progress_bar
from tokenmill_jobs.launcher import Launcher

_BUNDLE, _RESULT = TypeAdapter(Bundle), TypeAdapter(BundleResult)


def on_ray(launcher: Launcher) -> MapBundles:
    return partial(_map_on_ray, launcher)


def _write_bundle(row: dict[str, Any], writer: ShardWriter) -> dict[str, Any]:
    # A mistake comes back as a row: raised, it would be logged with a traceback.
    try:
        result = writer(_BUNDLE.validate_json(row["bundle"]))
    except (UserError, OSError) as error:
        return {"result": "", "error": str(error)}
    return {"result": _RESULT.dump_json(result).decode(), "error": ""}


def _map_on_ray(
    launcher: Launcher, writer: ShardWriter, bundles: list[Bundle]
) -> Iterator[BundleResult]:
    with progress_bar("Tokenizing", len(bundles)) as show:
        launcher.start()
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        rows = [{"bundle": _BUNDLE.dump_json(bundle).decode()} for bundle in bundles]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        results = dataset.map(_write_bundle, fn_kwargs={"writer": writer}).iter_rows()
        for done, row in enumerate(results, start=1):
            if row["error"]:
                raise UserError(row["error"])
            show(done, "")
            yield _RESULT.validate_json(row["result"])

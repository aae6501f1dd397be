"""What a submitted job runs: a command, or only its checks."""

import contextlib
import io
import json
import os
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from tokenmill.errors import UserError
from tokenmill_jobs.cli import exit_on_errors
from tokenmill_jobs.cluster.order import RESULT, STOPPED, VARIABLE, Order
from tokenmill_jobs.commands import data, measuring, training
from tokenmill_jobs.console import show_logs
from tokenmill_jobs.signals import interrupt, on_stop_signals

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": training.run,
    "train": training.train,
    "data build": data.build,
    "eval": measuring.evaluate,
}
_KEYS = {"api_key": "TOKENMILL_EVAL_KEY", "judge_key": "TOKENMILL_JUDGE_KEY"}


def _carry_out(order: Order, scratch: Path) -> None:
    if order.version != (own := version("tokenmill")):
        raise UserError(f"tokenmill is at {own}, and yours is {order.version}: install the same")
    is_shared = order.proof is None or os.path.exists(order.proof)
    order = order._replace(folder=order.folder if is_shared else None)
    os.chdir(order.folder or scratch)
    options = order.options
    if order.command == "eval":  # keys never travel, so they are the cluster's own
        options |= {option: os.environ.get(name) for option, name in _KEYS.items()}
    if order.proof is not None:
        from tokenmill_jobs.cluster.checks import check_order

        print(json.dumps(check_order(order) | {"folder": order.folder}))
    elif order.config is None:
        _COMMANDS[order.command](**options)
    else:
        (file := scratch / "config.yaml").write_text(json.dumps(order.config, ensure_ascii=False))
        _COMMANDS[order.command](str(file), **options)


def _main() -> None:
    show_logs()
    order, printed = Order.unpack(os.environ.pop(VARIABLE)), io.StringIO()
    with exit_on_errors(), on_stop_signals(interrupt), tempfile.TemporaryDirectory() as scratch:
        try:
            with contextlib.redirect_stdout(printed):
                _carry_out(order, Path(scratch))
        except KeyboardInterrupt:
            sys.exit(STOPPED)
        for line in printed.getvalue().splitlines():
            print(RESULT + line)


if __name__ == "__main__":
    _main()

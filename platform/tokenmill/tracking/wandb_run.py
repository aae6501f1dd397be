"""The wandb adapter: what a run looks like there. Any call may hang or fail in an outage."""

import collections
import json
import os
import re
import tempfile
from typing import Any, Literal

from tokenmill.artifacts import MANIFEST, fingerprint
from tokenmill.checkpoint.lineage import Ancestor
from tokenmill.evaluation.results import EvaluationManifest
from tokenmill.storage import Location
from tokenmill.tracking.wandb_ledger import WANDB

_SAMPLES_KEPT = 200  # the table is sent whole each time
_SCORE_COLUMNS = ["step", "task", "metric", "value", "low", "high", "rows"]


class WandbRun:
    def __init__(
        self,
        folder: Location,
        run_id: str,
        mode: Literal["online", "offline"],
        project: str,
        config: dict[str, Any],
    ) -> None:
        root = folder.path if folder.is_local else tempfile.gettempdir()
        # An offline run's artifacts wait here for `wandb sync`. A pod's home may be read-only.
        for variable in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
            os.environ.setdefault(variable, f"{root}/{WANDB}/files")
        import wandb

        self._wandb, self._online = wandb, mode == "online"
        self._samples: collections.deque[list[Any]] = collections.deque(maxlen=_SAMPLES_KEPT)
        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=30,
            # These would describe this process and its machine, not the workers.
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            mode=mode,
            project=project,
            name=folder.name,
            job_type=config["train"]["objective"],
            id=run_id,
            resume="allow",
            dir=root,
            config=config,
            settings=settings,
        )
        # wandb's own step may only grow. A resumed run repeats some of ours, and scores come late.
        self._run.define_metric("*", step_metric="step", step_sync=False)
        self._scored: set[str] = set()

    def received_step(self) -> int | None:
        """The last step that the server has, if there is a server."""
        return int(self._run.summary.get("step", 0)) if self._online else None

    def log_numbers(self, row: dict[str, Any]) -> None:
        self._run.log({key: value for key, value in row.items() if isinstance(value, int | float)})

    def add_samples(self, row: dict[str, Any]) -> None:
        if samples := row.get("samples"):
            while self._samples and self._samples[-1][0] >= row["step"]:  # it is being repeated
                self._samples.pop()
            self._samples.extend([row["step"], text] for text in samples)

    def log_samples(self) -> None:
        if self._samples:
            self._run.log({"samples": self._wandb.Table(["step", "text"], list(self._samples))})

    def log_scores(self, step: int, scores: EvaluationManifest) -> None:
        values = {f"eval/{task}/{metric}": value for task, metric, value, _ in scores.scores()}
        for name in values.keys() - self._scored:  # by name: which of two patterns wins is not said
            self._run.define_metric(name.replace("*", "_"), step_metric="eval/step")
            self._scored.add(name)
        self._run.log({"eval/step": step} | values)

    def log_score_table(self, scores: dict[int, EvaluationManifest]) -> None:
        rows = [
            [step, task, metric, value, *(ends or (None, None)), scores[step].tasks[task]["rows"]]
            for step in sorted(scores)
            for task, metric, value, ends in scores[step].scores()
        ]
        self._run.log({"evaluations": self._wandb.Table(list(_SCORE_COLUMNS), rows)})

    def log_checkpoint(self, checkpoint: Ancestor) -> None:
        self._run.log_artifact(self._artifact(checkpoint), aliases=[checkpoint.folder.name])

    def start_from(self, init: str, ancestors: list[Ancestor]) -> None:
        """wandb knows an artifact by its contents, so this is the one its own run logged."""
        self._run.config.update(
            {"lineage": [str(ancestor.folder) for ancestor in ancestors] or [init]},
            allow_val_change=True,
        )
        if ancestors and self._online:  # offline, wandb refuses inputs
            self._run.use_artifact(self._artifact(ancestors[0]))

    def finish(self) -> None:
        self._run.finish()

    def _artifact(self, checkpoint: Ancestor) -> Any:
        """It says where the weights are, and holds their manifest alone."""
        folder, manifest = checkpoint
        run = folder.parent.parent
        name = f"{re.sub(r'[^A-Za-z0-9_.-]', '-', run.name)[:100]}-{fingerprint(str(run))[:8]}"
        about = {
            "path": str(folder),
            "step": manifest.step,
            "objective": manifest.config["train"]["objective"],
            "init": manifest.config["model"]["init"],
            "data": manifest.data,
            "bytes": sum(manifest.files.values()),
        }
        artifact = self._wandb.Artifact(name, type="model", metadata=about)
        with artifact.new_file(MANIFEST) as file:
            json.dump(manifest.model_dump(mode="json"), file, indent=2)
        return artifact

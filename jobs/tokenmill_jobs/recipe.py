"""A recipe: text to a tokenizer, to shards, to a model, and on through any later stages.

Each part skips what is up to date.
"""

import dataclasses
import logging

from tokenmill.artifacts import MANIFEST
from tokenmill.checkpoint.folder import find_model
from tokenmill.checkpoint.manifest import STAGES, StagesManifest, newest_checkpoint
from tokenmill.data.build import build_shards
from tokenmill.data.inspection import summarize
from tokenmill.data.sources import find_sources, sources_fingerprint
from tokenmill.data.tally import Losses
from tokenmill.data.vocabulary import build_tokenizer
from tokenmill.errors import UserError
from tokenmill.model.families import family_of
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.config import ON_POLICY, Config, Stage
from tokenmill.training.plan import Plan, check_start, plan_run
from tokenmill.training.resume import result_fingerprint
from tokenmill.training.sizing import derive_shape
from tokenmill_jobs.checkpoint_evals import check_evaluations
from tokenmill_jobs.data_job import TaskRunner
from tokenmill_jobs.launcher import Launcher
from tokenmill_jobs.train_job import run_training

log = logging.getLogger(__name__)

# A stage runs on the same hardware, unless it says otherwise.
_INHERITED = {
    *("seed", "workers", "device", "zero_stage", "expert_parallel", "precision"),
    *("activation_checkpointing", "offload_optimizer"),
}


def run_recipe(launcher: Launcher, config: Config) -> Location:
    """Returns the last checkpoint."""
    check_recipe(config)
    run, stages = Location.of(config.run.dir), []
    checkpoint = base = run_training(launcher, plan_run(with_shards(launcher, config)))
    reward: dict[str, str] = {}
    for name, stage in config.stages.items():
        log.info("Stage %s", name)
        own = stage.model_copy(update={"train": stage.train.with_defaults(**reward)})
        plan = _plan_stage(launcher, config, name, own, checkpoint)
        result = run_training(launcher, plan)
        if plan.train.objective == "reward":  # a side branch, for the stages after it to use
            reward = {"reward": str(result)}
        else:
            checkpoint = result
            stages.append(plan.folder.name)
    if stages:
        StagesManifest(base=base.name, runs=stages).write(run / STAGES)
    else:
        (run / STAGES / MANIFEST).delete()
    return checkpoint


def check_recipe(config: Config) -> None:
    """Before hours of tokenizing and training."""
    check_start(config)
    if config.model.init is None:
        family_of(derive_shape(config.model, config.tokenizer.vocab_size, None))
    check_evaluations(config.eval)
    has_reward_model = False
    for name, stage in config.stages.items():
        if not (stage.data.inputs or stage.data.path or stage.data.mix):
            raise UserError(f"stages.{name}.data.inputs: required. Name that stage's files")
        find_sources(stage.data.inputs)
        if stage.train.objective in ON_POLICY and (stage.train.reward or not has_reward_model):
            from tokenmill.training.rewards import Reward

            Reward.named(stage.train.reward, None)
        has_reward_model |= stage.train.objective == "reward"


def _plan_stage(
    launcher: Launcher, recipe: Config, name: str, stage: Stage, start: Location
) -> Plan:
    """Its folder is named for all that decides its result. So a change reruns it and the stages
    after it, and loses nothing."""
    stages = Location.of(recipe.run.dir) / STAGES
    shared = recipe.train.model_fields_set & _INHERITED
    sources = sources_fingerprint(find_sources(stage.data.inputs), stage.data.model_dump())
    own = stage.train.with_defaults(**{key: getattr(recipe.train, key) for key in shared})
    config = Config(
        run=recipe.run.model_copy(update={"dir": str(stages / f"{name}-inputs-{sources[:8]}")}),
        data=stage.data,
        model=stage.model.model_copy(update={"init": str(start)}),
        eval=recipe.eval,
    ).model_copy(update={"train": own})
    plan = plan_run(with_shards(launcher, config))
    return dataclasses.replace(plan, folder=stages / f"{name}-{result_fingerprint(plan)[:8]}")


def with_shards(launcher: Launcher, config: Config) -> Config:
    """Builds those that the config's inputs call for, and names them in it."""
    if not (config.data.inputs or config.data.path or config.data.mix):
        raise UserError("data.inputs: required. Name your files, or a folder of them")
    if not config.data.inputs or config.train.objective in ON_POLICY:
        return config
    try:
        shards = str(_prepare_data(launcher, config))
    except UserError as error:
        if " --" not in str(error):
            raise
        keys = "data.skip_bad_rows=true or data.map.text=body"
        raise UserError(f"{error}. In a recipe, options are keys such as {keys}") from None
    return config.model_copy(update={"data": config.data.model_copy(update={"path": shards})})


def _prepare_data(launcher: Launcher, config: Config) -> Location:
    run = Location.of(config.run.dir)
    sources = find_sources(config.data.inputs, exclude=run)
    in_use = newest_checkpoint(run) is not None
    if given := config.tokenizer.path or config.model.init:
        folder = find_model(given, weights=False)
    else:
        folder = run / "tokenizer"
        size, algorithm = config.tokenizer.vocab_size, config.tokenizer.algorithm
        build_tokenizer(sources, size, folder, config.data, algorithm, in_use)
    shards = Location.of(config.data.path or run / "data")
    tokenizer = Tokenizer.load(folder)
    manifest = build_shards(sources, tokenizer, shards, config.data, TaskRunner(launcher), in_use)
    summary = summarize(manifest)
    log.info("%s tokens from %s documents", f"{summary['tokens']:,}", f"{summary['documents']:,}")
    for loss in filter(summary.get, Losses.model_fields):
        log.info("%s: %s", loss.replace("_", " ").capitalize(), f"{summary[loss]:,}")
    return shards

"""A recipe: text to a tokenizer, to shards, to a model. Each stage skips what is up to date."""

import logging

from tokenmill.checkpoint.folder import find_model
from tokenmill.checkpoint.manifest import newest_checkpoint
from tokenmill.data.build import build_shards
from tokenmill.data.inspection import summarize
from tokenmill.data.sources import find_sources
from tokenmill.data.tally import Losses
from tokenmill.data.vocabulary import build_tokenizer
from tokenmill.errors import UserError
from tokenmill.model.families import family_of
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.config import Config
from tokenmill.training.plan import plan_run
from tokenmill.training.sizing import derive_shape
from tokenmill_jobs.checkpoint_evals import check_evaluations
from tokenmill_jobs.data_job import TaskRunner
from tokenmill_jobs.launcher import Launcher
from tokenmill_jobs.train_job import run_training

log = logging.getLogger(__name__)


def run_recipe(launcher: Launcher, config: Config) -> Location:
    """Returns the last checkpoint."""
    if config.model.init is None:  # before hours of tokenizing
        family_of(derive_shape(config.model, config.tokenizer.vocab_size, None))
    check_evaluations(config.eval)
    return run_training(launcher, plan_run(with_shards(launcher, config)))


def with_shards(launcher: Launcher, config: Config) -> Config:
    """Builds those that the config's inputs call for, and names them in it."""
    if config.data.inputs:
        try:
            shards = str(_prepare_data(launcher, config))
        except UserError as error:
            if " --" not in str(error):
                raise
            keys = "data.skip_bad_rows=true or data.map.text=body"
            raise UserError(f"{error}. In a recipe, options are keys such as {keys}") from None
        config = config.model_copy(update={"data": config.data.model_copy(update={"path": shards})})
    elif config.data.path is None and not config.data.mix:
        raise UserError("data.inputs: required. Name your text files, or a folder of them")
    return config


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

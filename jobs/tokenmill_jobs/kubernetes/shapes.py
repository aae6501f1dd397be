"""The shape of a model that the cluster will read, for sizing its pods."""

from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.storage import Location
from tokenmill_jobs.kubernetes.site import PATH_STARTS
from tokenmill_jobs.plan_job import read_target


def is_readable(name: str) -> bool:
    """From here. What is on the shared volume seldom is."""
    return not name.startswith(PATH_STARTS) or Location.of(name).exists()


def shape_of(model: str, like: str | None) -> ModelConfig:
    if not (like or is_readable(model)):
        raise UserError(
            f"{model} cannot be read from here, so its size is unknown: add --like with a MODEL "
            "or a config.json of the same shape"
        )
    _, shape = read_target(like or model, [])
    if shape is None:
        raise UserError(f"{like or model} is a recipe: give a MODEL or its config.json")
    return shape

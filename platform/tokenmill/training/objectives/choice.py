"""The objective that `train.objective` names."""

from typing import Any

from tokenmill.training.config import ObjectiveName
from tokenmill.training.objectives.base import Objective
from tokenmill.training.objectives.pretrain import Pretraining
from tokenmill.training.objectives.reinforcement import Grpo, Ppo
from tokenmill.training.objectives.supervised import Dpo, RewardModelling, Sft

OBJECTIVES: dict[ObjectiveName, type[Objective[Any]]] = {
    "pretrain": Pretraining,
    "sft": Sft,
    "dpo": Dpo,
    "reward": RewardModelling,
    "ppo": Ppo,
    "grpo": Grpo,
}

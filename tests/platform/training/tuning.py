"""Small chats, pairs and prompts, and plans that tune on them."""

import random

from tests.helpers import sentences
from tokenmill.training.config import Config
from tokenmill.training.plan import plan_run


def pairs(count):
    """Polite answers are preferred. Some share a beginning with the rude ones."""
    chance = random.Random(0)
    return [
        {
            "prompt": f"{number} {text[: chance.randint(5, 60)]}",
            "chosen": chance.choice(["the otter swims", "the heron waits"]),
            "rejected": chance.choice(["the weasel hides behind the barn", "At 3"]),
        }
        for number, text in enumerate(sentences(count))
    ]


def chats(count):
    return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs(count)]


def tuning_plan(run, objective, init, data, lora=None, **train):
    is_prompts = objective in ("ppo", "grpo")
    data = {"inputs": str(data), "validation_fraction": 0.2} if is_prompts else {"path": str(data)}
    return plan_run(
        Config(
            run={"dir": str(run), "wandb": "disabled"},
            data=data,
            model={"init": str(init)} | ({"lora": lora} if lora else {}),
            train={"objective": objective} | train,
        )
    )

"""PPO and GRPO, on a small assistant that answers politely half of the time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import build, read_metrics, stored_rows, write_jsonl
from tests.platform.training.tuning import pairs, tuning_plan
from tokenmill.errors import UserError
from tokenmill.training.objectives.reinforcement import gae

BRIEF = {"reply_tokens": 20, "validation_rows": 40}
POLITE = """
def polite(completions, chosen, **_):
    return [reply[0]["content"] == own for reply, own in zip(completions, chosen)]

def broken(completions, **_):
    return [float("nan")] * len(completions)
"""


@pytest.fixture(scope="module")
def folder(one, tuning, tokenizer, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("assistant"), pairs(200)
    both = [
        {"prompt": row["prompt"], "output": row[s]} for row in rows for s in ("chosen", "rejected")
    ]
    build([write_jsonl(folder / "both.jsonl", both)], tokenizer, folder / "both", 0.2)
    facts = [{"prompt": row["prompt"], "answers": ["otter", "heron"]} for row in rows]
    write_jsonl(folder / "facts.jsonl", facts)
    write_jsonl(folder / "pairs.jsonl", rows)
    (folder / "rewards.py").write_text(POLITE)
    one.train(
        tuning_plan(
            folder / "sft", "sft", tuning / "llama", folder / "both", steps=80, learning_rate=5e-3
        )
    )
    one.train(
        tuning_plan(
            folder / "judge",
            "reward",
            folder / "sft",
            tuning / "pairs",
            steps=30,
            learning_rate=3e-3,
        )
    )
    return folder


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("objective", "reward"), [("ppo", "judge"), ("grpo", "eval")])
def test_held_out_reward_rises_and_kl_stays_bounded(one, folder, tmp_path, objective, reward, seed):
    reward = reward if reward == "eval" else str(folder / reward)
    settings = BRIEF | {"reward": reward, "seed": seed, "steps": 12, "learning_rate": 5e-4}
    one.train(tuning_plan(tmp_path, objective, folder / "sft", folder / "facts.jsonl", **settings))
    first, *_, last = rows = read_metrics(tmp_path)
    assert last["validation_reward"] > first["initial_validation_reward"] + 0.15
    assert first["kl"] == pytest.approx(0, abs=1e-4)
    assert max(row["kl"] for row in rows) < 2 and 0 < last["validation_kl"] < 2


@pytest.mark.parametrize(
    ("objective", "lora", "stage"),
    [("grpo", {"rank": 4}, 3), ("ppo", None, 3), ("ppo", {"rank": 4}, 2)],
)
def test_two_workers_and_a_resume_draw_and_learn_the_same(
    one, two, folder, tmp_path, objective, lora, stage
):
    start = objective, folder / "sft", folder / "pairs.jsonl", lora
    settings = BRIEF | {"reward": f"{folder}/rewards.py:polite", "steps": 3, "batch_size": 3}
    one.train(tuning_plan(tmp_path / "one", *start, **settings))
    apart = tuning_plan(tmp_path / "two", *start, zero_stage=stage, micro_batch=5, **settings)
    two.train(apart, stop_at=1)
    two.train(apart)
    for ours, theirs in zip(*(read_metrics(tmp_path / run) for run in ("one", "two")), strict=True):
        for key in ("reward", "reply_tokens", "loss", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-2, abs=1e-5)


def test_a_bad_reward_ends_the_run_on_every_worker(two, folder, tmp_path):
    settings = BRIEF | {"reward": f"{folder}/rewards.py:broken", "batch_size": 1}
    with pytest.raises(UserError, match=r"broken in .* must give a finite number"):
        two.train(tuning_plan(tmp_path, "grpo", folder / "sft", folder / "pairs.jsonl", **settings))


def test_the_prompts_held_out_are_those_of_the_shards(folder, tmp_path):
    plan = tuning_plan(
        tmp_path, "grpo", folder / "sft", folder / "facts.jsonl", reward="eval", **BRIEF
    )
    chats = stored_rows(folder / "both", "validation")[::2]
    assert len(chats) > 20
    for prompt, chat in zip(plan.data.validation, chats, strict=True):
        assert prompt.ids.tolist() == chat[: len(prompt.ids)]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.floats(0, 1))
def test_gae_is_its_defining_sum(lengths, decay):
    rewards, values = np.random.default_rng(0).normal(size=(2, sum(lengths)))
    ends, expected = np.cumsum(lengths), []
    for own, guessed in zip(np.split(rewards, ends[:-1]), np.split(values, ends[:-1]), strict=True):
        errors = own + np.append(guessed[1:], 0) - guessed
        expected += [errors[t:] @ decay ** np.arange(len(own) - t) for t in range(len(own))]
    last = np.isin(np.arange(len(rewards)), ends - 1)
    assert gae(rewards, values, last, decay) == pytest.approx(expected)

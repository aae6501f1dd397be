"""Recipes with stages, rehearsals, sweeps and checkpoints' scores, on a worker without Ray."""

import json
from pathlib import Path

import pytest

from tests.helpers import read_metrics, sentences, write_jsonl
from tests.platform.training.tuning import chats, pairs
from tokenmill.checkpoint.folder import find_model
from tokenmill.checkpoint.lineage import lineage
from tokenmill.storage import Location

RECIPE = """
extends: assistant
run: {dir: run, wandb: disabled}
tokenizer: {vocab_size: 340}
data: {inputs: text.jsonl, validation_fraction: 0.1}
model: {size: 1}
train: {steps: 3, sequence_length: 128, batch_size: 2, sample_prompts: []}
stages:
  sft: {data: {inputs: chats.jsonl}, train: {steps: 2}}
  dpo: {data: {inputs: pairs.jsonl}, train: {steps: 2}}
"""


@pytest.fixture
def trained(tokenmill, one, monkeypatch):
    """The plans that have been trained."""
    plans = []
    monkeypatch.setattr(
        "tokenmill_jobs.train_job._train_from",
        lambda _, plan, *__: (plans.append(plan), one.train(plan)),
    )
    Path("recipe.yaml").write_text(RECIPE)
    write_jsonl(Path("text.jsonl"), [{"text": text} for text in sentences(300)])
    write_jsonl(Path("chats.jsonl"), chats(20))
    write_jsonl(Path("pairs.jsonl"), pairs(20))
    return plans


def test_a_change_reruns_only_its_stage_and_those_after(tokenmill, trained):
    def rerun(*settings):
        trained.clear()
        status, out, err = tokenmill("run", "recipe.yaml", *settings, "--json")
        assert status == 0, err
        assert json.loads(out)["checkpoint"] == str(find_model("run"))
        return [plan.train.objective for plan in trained]

    assert rerun() == ["pretrain", "sft", "dpo"]
    first = find_model("run")
    write_jsonl(Path("chats.jsonl"), chats(20))  # the same contents
    assert rerun() == []
    write_jsonl(Path("chats.jsonl"), chats(21))
    assert rerun() == ["sft", "dpo"]
    assert rerun("stages.dpo.train.beta=0.3") == ["dpo"]
    assert [a.manifest.config["train"]["objective"] for a in lineage(first)] == [
        "dpo",
        "sft",
        "pretrain",
    ]

    rlhf = "stages.reward.data.inputs=pairs.jsonl", "stages.ppo.data.inputs=pairs.jsonl"
    assert rerun(*rlhf, "stages.ppo.train={steps: 1, reply_tokens: 4}") == ["reward", "ppo"]
    assert trained[1].init == trained[0].init
    assert trained[1].reward.model.startswith(str(trained[0].folder))


def test_a_stages_mistake_is_found_before_any_training(tokenmill, trained):
    status, _, error = tokenmill("run", "recipe.yaml", "stages.ppo.data.inputs=pairs.jsonl")
    assert (status, trained) == (2, [])
    assert "train.reward: required" in error


def test_checkpoints_are_scored_and_a_failure_harms_nothing(tokenmill, trained, caplog):
    settings = "stages=null", "eval.files=text.jsonl", "eval.limit=4", "train.checkpoint_every=2"
    Path("run/evals").mkdir(parents=True)
    Path("run/evals/step-00000002").write_text("in the way")
    assert tokenmill("run", "recipe.yaml", *settings)[0] == 0
    assert len(read_metrics("run")) == 3
    assert "an evaluation failed: step-00000002" in caplog.text
    scores = Location.of("run/evals/step-00000003/tokenmill.json").read_json()["tasks"]["text"]
    assert scores["rows"] == 4 and scores["overlap"]["rows"] > 0


def test_a_rehearsal_takes_the_longest_batch_and_leaves_no_run(tokenmill, trained):
    assert tokenmill("run", "recipe.yaml", "stages=null")[0] == 0
    write_jsonl(
        Path("chats.jsonl"), [*chats(20), {"prompt": "At 3 " * 30, "completion": "the otter"}]
    )
    settings = "model.init=run", "data.inputs=chats.jsonl", "run.dir=r", "train.batch_size=1"
    out = tokenmill("plan", "sft", *settings, "eval.files=text.jsonl", "--rehearse", "--json")[1]
    found = json.loads(out)["rehearsal"]
    assert (found["steps"], found["tasks_scored"], found["largest_step_tokens"] > 90) == (
        4,
        1,
        True,
    )
    assert [plan.stop_at for plan in trained[1:]] == [3, 4]
    assert [path.name for path in Path("r").iterdir()] == ["data"]


def test_a_sweep_predicts_a_lower_loss_for_a_longer_run(tokenmill, trained, monkeypatch):
    monkeypatch.setattr("tokenmill_jobs.sweep_job._LEAST_STEPS", 1)
    settings = "stages=null", "model.size=4", "train.steps=16", "train.sequence_length=16"
    found = json.loads(tokenmill("plan", "recipe.yaml", *settings, "--sweep", "--json")[1])["sweep"]
    shapes = [(plan.model.width, plan.train.steps) for plan in trained]
    assert shapes == [(width, steps) for width in (64, 128, 192) for steps in (2, 4, 8)]
    assert found["predicted_loss"] < min(run["loss"] for run in found["runs"])
    assert Path(found["plot"]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("steps", "warned"), [(2, False), (8, True)])
def test_a_text_too_small_for_its_run_gets_a_warning(tokenmill, trained, caplog, steps, warned):
    write_jsonl(Path("text.jsonl"), [{"text": text} for text in sentences(8)])
    settings = "stages=null", "eval=null", f"train.steps={steps}"
    assert tokenmill("run", "recipe.yaml", *settings)[0] == 0
    assert ("by heart" in caplog.text) == warned

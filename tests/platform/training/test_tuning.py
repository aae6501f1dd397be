"""SFT, DPO and LoRA: what they save, and that the split of a batch changes nothing."""

import itertools
import math
import shutil

import pytest
import torch
import transformers
from tokenizers import processors
from torch.testing import assert_close

from tests.helpers import (
    build,
    load_stock,
    plan_for,
    read_metrics,
    save_stock,
    stock_model,
    stored_rows,
    with_backend,
    write_jsonl,
)
from tests.platform.training.tuning import chats, tuning_plan
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.errors import UserError
from tokenmill.planning.memory import Job
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.messages import Message
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.training.parameters import planned_parameters

QUICK = {"steps": 3, "batch_size": 3, "learning_rate": 1e-3}
LORA = {"rank": 4, "alpha": 12}


def losses(run):
    return [row[key] for row in read_metrics(run) for key in ("loss", "grad_norm")]


@pytest.mark.parametrize(
    ("objective", "family", "lora", "split"),
    [
        ("sft", "qwen3_moe", None, {"zero_stage": 3}),
        ("sft", "qwen2", LORA, {"zero_stage": 3, "activation_checkpointing": True}),
        ("dpo", "qwen3_moe", LORA, {"expert_parallel": 2, "workers": 2}),
        ("dpo", "qwen3_moe", None, {"expert_parallel": 2, "workers": 2}),
        ("reward", "llama", LORA, {"zero_stage": 2}),
        ("reward", "llama", None, {"zero_stage": 3}),
        ("pretrain", "llama", LORA, {"zero_stage": 1}),
    ],
)
def test_two_workers_and_a_resume_change_nothing(
    one, two, tuning, tmp_path, objective, family, lora, split
):
    start = (
        objective,
        tuning / family,
        tuning / ("pairs" if objective in ("dpo", "reward") else "chats"),
    )
    one.train(tuning_plan(tmp_path / "one", *start, lora, **QUICK))
    apart = tuning_plan(tmp_path / "two", *start, lora, micro_batch=1, **QUICK | split)
    two.train(apart, stop_at=1)
    two.train(apart)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)
    ends = [read_metrics(tmp_path / run)[-1]["validation_loss"] for run in ("one", "two")]
    assert ends[0] == pytest.approx(ends[1], rel=1e-3)


@pytest.mark.parametrize(("objective", "data"), [("sft", "chats"), ("dpo", "pairs")])
@pytest.mark.parametrize("stage", [2, 3])
def test_no_label_gives_no_nan_and_no_hang(two, tuning, tmp_path, objective, data, stage):
    """One worker has only a prompt that was cut short, and the other has nothing."""
    settings = QUICK | {"batch_size": 1, "sequence_length": 4, "zero_stage": stage}
    two.train(tuning_plan(tmp_path, objective, tuning / "qwen3_moe", tuning / data, **settings))
    for row in read_metrics(tmp_path):
        assert row["loss"] == pytest.approx(0 if objective == "sft" else math.log(2))
        assert "skipped" not in row


def test_the_reference_is_computed_once(one, tuning, tmp_path):
    def forbid(patch):
        patch.setattr("tokenmill.training.objectives.supervised.Dpo._logprobs", None)

    plan = tuning_plan(tmp_path, "dpo", tuning / "llama", tuning / "pairs", **QUICK)
    one.train(plan, stop_at=1)
    one.train(plan, stop_at=2, prepare=forbid)
    longer = QUICK | {"steps": 5, "batch_size": 2}  # which reads samples that it did not plan on
    one.train(tuning_plan(tmp_path, "dpo", tuning / "llama", tuning / "pairs", **longer))
    assert read_metrics(tmp_path)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "targets"), [("qwen2", []), ("qwen3_moe", []), ("gpt2", []), ("gpt2", ["value"])]
)
def test_peft_loads_the_adapter_and_gives_the_checkpoints_logits(
    one, tuning, tmp_path, family, targets
):
    import peft

    lora, settings = LORA | {"targets": targets}, QUICK | {"learning_rate": 0.02}
    plan = tuning_plan(tmp_path, "sft", tuning / family, tuning / "chats", lora, **settings)
    one.train(plan)
    folder, tokens = plan.resume_point()[0], torch.randint(340, (1, 40))
    before = (base := load_stock(tuning / family))(tokens).logits
    adapted = peft.PeftModel.from_pretrained(base, str(folder / "adapter"))(tokens).logits
    assert_close(load_stock(folder)(tokens).logits, adapted, atol=1e-4, rtol=0)
    assert (adapted - before).abs().max() > 0.1
    saved = ModelFolder.open(str(folder)).weights_fingerprint()
    assert saved[32:] != plan.init_fingerprint[32:]
    trained = sum(p.numel() for p in planned_parameters(plan).values() if p.requires_grad)
    assert Job(plan.model, plan.train, plan.lora, 0).trained_parameters == trained


@pytest.mark.parametrize("has_bos", [False, True])
def test_a_base_model_gets_a_template_and_no_token_is_doubled(one, tokenizer, tmp_path, has_bos):
    def add_bos(backend):
        opening = [("<|im_start|>", 1)]
        backend.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, opening)

    files = (with_backend(tokenizer, add_bos) if has_bos else tokenizer).files
    bare = Tokenizer({name: text for name, text in files.items() if "template" not in name})
    base = save_stock(stock_model("llama", vocab_size=340), bare, tmp_path / "base")
    build([write_jsonl(tmp_path / "c.jsonl", chats(9))], bare, tmp_path / "data", 0)
    for row in stored_rows(tmp_path / "data"):
        assert (row[0] == 1, row.count(1), row.count(0)) == (has_bos, has_bos, 2)
        assert (0, 0) not in itertools.pairwise(row)
    one.train(tuning_plan(tmp_path / "run", "sft", base, tmp_path / "data", **QUICK))

    tuned, asked = ModelFolder.open(str(tmp_path / "run")), chats(9)[0]["prompt"]
    served = ChatRenderer(tuned.tokenizer).encode([Message("user", asked)], True).ids
    assert stored_rows(tmp_path / "data")[0][: len(served)] == served
    stock = transformers.AutoTokenizer.from_pretrained(tuned.source)
    turns = [{"role": "user", "content": asked}]
    assert stock.apply_chat_template(turns, add_generation_prompt=True)["input_ids"] == served


def test_the_templates_stop_token_and_the_lineage_are_recorded(one, tuning, tmp_path):
    one.train(tuning_plan(tmp_path / "a", "sft", tuning / "llama", tuning / "chats", **QUICK))
    one.train(tuning_plan(tmp_path / "b", "dpo", tmp_path / "a", tuning / "pairs", **QUICK))
    shutil.rmtree(tmp_path / "a")
    model = ModelFolder.open(str(tmp_path / "b"))
    assert model.stop_tokens == {0, model.tokenizer.backend.token_to_id("<|im_end|>")}
    card = (model.location / "README.md").read().decode()
    marks = [str(tuning / "llama"), "1. sft", "chats.jsonl", "2. dpo", "pairs.jsonl", '"beta": 0.1']
    assert (places := list(map(card.index, marks))) == sorted(places)


def test_lora_refuses_to_teach_a_token_that_the_head_cannot_tell_apart(
    one, shards, tuning, tmp_path
):
    one.train(plan_for(tmp_path / "base", shards, {"size": 1}, steps=3, sample_prompts=[]))
    with pytest.raises(UserError, match=r"never trained on <\|im_end\|>"):
        tuning_plan(tmp_path / "run", "sft", tmp_path / "base", tuning / "chats", LORA)


@pytest.mark.parametrize(
    ("objective", "data", "settings", "message"),
    [
        ("sft", "pairs", {}, "would learn the rejected"),
        ("dpo", "chats", {}, "no chosen and rejected"),
        ("sft", "chats", {"beta": 0.2}, "beta does nothing"),
        ("sft", "chats", {"lora": {"targets": "up"}}, "not among query"),
        ("ppo", "chats.jsonl", {}, "train.reward: required"),
        ("grpo", "pairs.jsonl", {"reward": "eval"}, "no answer field"),
        ("grpo", "chats.jsonl", {"reward": "none.py:f"}, "there is no"),
    ],
)
def test_mistakes_are_found_before_a_run(tuning, tmp_path, objective, data, settings, message):
    with pytest.raises((UserError, ValueError), match=message):
        tuning_plan(tmp_path, objective, tuning / "qwen3_moe", tuning / data, **settings)

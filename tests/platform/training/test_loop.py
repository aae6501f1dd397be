import math

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.helpers import build, load_stock, plan_for, read_metrics, sentences, write_jsonl
from tokenmill.data.loader import Loader
from tokenmill.errors import UserError
from tokenmill.training.config import TrainSection
from tokenmill.training.execution import choose_execution
from tokenmill.training.guard import SpikeGuard
from tokenmill.training.muon import orthogonalize
from tokenmill.training.resume import check_resume
from tokenmill.training.schedules import rate_share

SHORT = {"sequence_length": 32, "batch_size": 4, "sample_prompts": []}


def sabotage(factors):
    """Scales the gradients of some steps, on the last rank only."""

    def prepare(patch):
        from tokenmill.training.trainer import Trainer

        def learn_from(self, batch, counts):
            sums = self.model.forward(batch)
            last = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
            factor = factors.get(self.steps, 1) if last else 1
            self.model.backward(self._objective.loss(sums, counts) * factor)
            return sums

        patch.setattr(Trainer, "_learn_from", learn_from)

    return prepare


@pytest.mark.parametrize(("stage", "precision"), [*[(s, "fp32") for s in range(4)], (1, "bf16")])
def test_a_bad_step_is_skipped_and_changes_nothing(two, shards, tmp_path, stage, precision):
    settings = {"steps": 24, "checkpoint_every": 21, "zero_stage": stage, "precision": precision}
    plan = plan_for(tmp_path, shards, {"size": 1}, **SHORT, **settings)
    bad = sabotage({22: math.nan, 23: 1e4})
    two.train(plan, stop_at=23, prepare=bad)
    two.train(plan, prepare=bad)
    before, after, later = (
        (tmp_path / f"checkpoints/step-{step:08d}/training/state.safetensors").read_bytes()
        for step in (21, 23, 24)
    )
    assert before == after != later
    rows = read_metrics(tmp_path)
    assert [row["step"] for row in rows if "skipped" in row] == [22, 23]
    assert (rows[21]["skipped"], rows[21]["grad_norm"]) == ("the gradient is not finite", None)
    assert "far above its usual" in rows[22]["skipped"]


@pytest.mark.parametrize("stage", range(4))
def test_training_goes_on_after_a_non_finite_step(two, shards, tmp_path, stage):
    plan = plan_for(tmp_path, shards, {"size": 1}, **SHORT, steps=5, zero_stage=stage)
    two.train(plan, prepare=sabotage({2: math.inf}))
    assert [row["step"] for row in read_metrics(tmp_path) if "skipped" in row] == [2]


def test_a_mixture_resumes_and_logs_epochs_by_set(two, shards, tokenizer, tmp_path):
    other = tmp_path / "other"
    build([write_jsonl(tmp_path / "rows.jsonl", sentences(30, seed=7))], tokenizer, other)
    mix, settings = {str(shards): 1, str(other): 3}, SHORT | {"steps": 4}
    whole, resumed = (plan_for(tmp_path / name, mix, {"size": 1}, **settings) for name in "ab")
    two.train(whole)
    two.train(resumed, stop_at=2)
    two.train(resumed)
    first, second = (read_metrics(tmp_path / name) for name in "ab")
    assert [row["loss"] for row in first] == [row["loss"] for row in second]
    assert first[-1]["epoch"] == first[-1]["epochs"][str(other)] > first[-1]["epochs"][str(shards)]
    with pytest.raises(UserError, match="not in those shares"):
        check_resume(plan_for(tmp_path / "a", mix | {str(other): 2}, {"size": 1}, **settings))


def test_repeated_bad_steps_end_the_run(two, shards, tmp_path):
    plan = plan_for(tmp_path, shards, {"size": 1}, **SHORT, steps=9, max_skipped_steps=3)
    with pytest.raises(UserError, match=r"step 4 after 3 skipped .* not finite"):
        two.train(plan, prepare=sabotage(dict.fromkeys(range(2, 9), math.nan)))


@pytest.mark.parametrize("layout", [{"zero_stage": 3}, {"expert_parallel": 2, "workers": 2}])
def test_what_is_logged(two, shards, tokenizer, tmp_path, layout):
    settings = SHORT | layout | {"steps": 8, "sample_prompts": ["At 3", ""]}
    plan = plan_for(tmp_path, shards, {"size": 1, "experts": 4}, **settings)
    two.train(plan)
    row, stock = read_metrics(tmp_path)[-1], load_stock(plan.resume_point()[0])
    for key in ("tokens_per_s", "mfu", "peak_memory_bytes", "data_wait_s", "learning_rate"):
        assert row[key] > 0
    assert sum(row["expert_load"][0]) == pytest.approx(1, abs=1e-3)
    assert 1 <= row["max_expert_load"] <= 2
    assert len(row["samples"]) == 2
    assert row["samples"][0].startswith("At 3")
    assert len(row["samples"][0]) > 10

    text = Loader(plan.data, "validation", 32)
    rows = text.rows(text.spread(1000))
    tokens, positions, labels = (torch.from_numpy(array) for array in rows[:3])
    logits = stock(tokens, position_ids=positions, use_cache=False).logits
    nats = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum").item()
    size = len(tokenizer.decode(labels[labels >= 0].tolist()).encode())
    assert row["validation_loss"] == pytest.approx(nats / int((labels >= 0).sum()), rel=1e-5)
    assert row["validation_bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def test_schedules():
    wsd = TrainSection(steps=10, warmup_steps=2, decay_share=0.4)
    shares = [rate_share(wsd, step) for step in range(1, 11)]
    assert shares == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]

    cosine = TrainSection(steps=50, warmup_steps=10, schedule="cosine")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (stock,) = transformers.get_cosine_schedule_with_warmup(optimizer, 10, 50).lr_lambdas
    assert [rate_share(cosine, s + 1) for s in range(10, 50)] == pytest.approx(
        [*map(stock, range(10, 50))]
    )


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_orthogonalization_is_torchs_muon(shape):
    weight = torch.nn.Parameter(torch.zeros(shape))
    weight.grad = torch.randn(shape)
    expected = orthogonalize(weight.grad[None])[0]
    torch.optim.Muon([weight], lr=1, weight_decay=0).step()
    assert (expected + weight).norm() < 0.03 * expected.norm()  # torch iterates in bf16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expert_parallel": 3, "workers": 3}, "must divide"),
        ({"expert_parallel": 2, "workers": "2:4"}, "fixed at a multiple"),
        ({"expert_parallel": 2, "workers": 2, "zero_stage": 3}, "stage 3"),
    ],
)
def test_wrong_layouts_are_refused_before_the_start(shards, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        plan_for(tmp_path, shards, {"experts": 4}, **settings)


def test_execution_follows_the_device_and_the_length(shards, tmp_path, monkeypatch):
    def execution(gpu=False, **settings):
        plan = plan_for(tmp_path, shards, {}, **settings)
        return choose_execution(plan.model, plan.train, gpu, workers=1)

    on_gpu, on_cpu = execution(gpu=True, zero_stage=0), execution(zero_stage=0)
    assert (on_gpu.bf16, on_gpu.zero_stage, on_cpu.bf16, on_cpu.zero_stage) == (True, 1, False, 0)
    monkeypatch.setenv("CXX", "sh")
    assert (execution(steps=10).compile, execution(steps=10**5).compile) == (False, True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not execution(steps=10**5).compile


@pytest.mark.parametrize(("rise", "skipped"), [(5, 0), (20, 2), (1e4, 10), (math.inf, 10)])
def test_a_lasting_rise_is_let_through_and_an_explosion_is_not(rise, skipped):
    guard, objections = SpikeGuard(TrainSection(), usual_norm=1), []
    for _ in range(10):
        objections.append(guard.objection(1, rise, updates=100))
        guard.record(rise, objections[-1])
    assert [bool(objection) for objection in objections] == [n < skipped for n in range(10)]

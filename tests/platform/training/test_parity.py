"""Training on several workers against a plain loop over a transformers model.

The plain loop shares only the sample order with ours. It runs each document apart, and has its
own losses, clipping, Muon and schedule.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.helpers import load_stock, plan_for, read_metrics, save_stock, stock_model
from tests.workers import Workers
from tokenmill.checkpoint.load import StoredTensors
from tokenmill.data.loader import Loader
from tokenmill.model.weight_names import export_parameters
from tokenmill.storage import Location

STEPS, CLIP, IDLE_EXPERT = 20, 0.5, 3
SETTINGS = {
    "steps": STEPS,
    "sequence_length": 32,
    "batch_size": 7,  # uneven over two workers, so one pads
    "micro_batch": 2,
    "clip_norm": CLIP,
    "learning_rate": 1e-3,
    "embedding_rate": 2e-3,
    "head_rate": 5e-4,
    "weight_decay": 0.1,
    "warmup_steps": 3,
    "decay_share": 0.5,
    "keep_every": 1,
    "sample_prompts": [],
}


@pytest.fixture(scope="module")
def starts(tmp_path_factory, tokenizer):
    dense, moe = stock_model("qwen3"), stock_model("qwen3_moe", norm_topk_prob=True)
    with torch.no_grad():
        # One channel is always large and positive, and one expert's router logit opposes it.
        moe.model.embed_tokens.weight[:, 0] = 8
        for layer in moe.model.layers:
            layer.mlp.gate.weight[:, 0] = 0
            layer.mlp.gate.weight[IDLE_EXPERT, 0] = -2
    models = {"dense": dense, "moe": moe, "tied": stock_model("llama", tie_word_embeddings=True)}
    return {
        name: save_stock(model, tokenizer, tmp_path_factory.mktemp(name))
        for name, model in models.items()
    }


def plain_loss(model, rows):
    """(next-token loss, what is minimised)."""
    total, balance, z_loss = 0, 0, 0
    for tokens, positions, labels, present in zip(*map(torch.from_numpy, rows), strict=True):
        starts = (positions[present] == 0).nonzero()[1:, 0]
        extras = {"output_router_logits": True} if model.config.model_type == "qwen3_moe" else {}
        outputs = [model(part[None], **extras) for part in tokens[present].tensor_split(starts)]
        logits = torch.cat([output.logits[0] for output in outputs])
        total += F.cross_entropy(logits, labels[present], reduction="sum")
        for layer in range(2 if extras else 0):
            routed = torch.cat([output.router_logits[layer] for output in outputs])
            load = routed.topk(2).indices.flatten().bincount(minlength=4) / (2 * len(routed))
            assert load[IDLE_EXPERT] == 0
            balance += 4 * (load * routed.softmax(-1).mean(0)).sum() / 2
            z_loss += routed.logsumexp(-1).square().sum() / 2
    loss = total / (rows.labels >= 0).sum()
    return loss, loss + 0.01 * balance / len(rows.tokens) + 0.001 * z_loss / rows.present.sum()


def plain_muon(name, parameter, momenta, rate):
    momentum = momenta[name] = 0.95 * momenta.get(name, 0) + parameter.grad
    update = parameter.grad + 0.95 * momentum
    parameter.mul_(1 - rate * 0.1)
    # transformers stacks the experts, and joins each one's gate and up.
    outputs = parameter.shape[-2] // (2 if "gate_up" in name else 1)
    shape = -1, outputs, parameter.shape[-1]
    for matrix, x in zip(parameter.view(shape), update.view(shape), strict=True):
        x = x / x.norm().clamp(min=1e-12)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x - 4.7750 * gram @ x + 2.0315 * gram @ gram @ x
        matrix -= rate * max(1, outputs / shape[2]) ** 0.5 * x


def plain_run(plan):
    """Losses, pre-clip norms and the first step's gradients."""
    model, muon = load_stock(plan.init), plan.train.optimizer == "muon"
    named = dict(model.named_parameters())
    hidden = {n: p for n, p in named.items() if "_proj" in n}
    embedding = {n: p for n, p in named.items() if "embed" in n and not plan.model.tie_head}
    rest = {n: p for n, p in named.items() if n not in hidden | embedding}
    groups = [(embedding, 2e-3, 0), (rest, 5e-4, 0), ({} if muon else hidden, 1e-3, 0.1)]
    adam = torch.optim.AdamW(
        [{"params": [*ps.values()], "peak": peak, "weight_decay": wd} for ps, peak, wd in groups],
        betas=(0.9, 0.95),
        eps=1e-10,
    )
    text, rows = Loader(plan.data, "train", plan.train.sequence_length), plan.train.batch_size
    losses, norms, momenta, first_gradients = [], [], {}, None
    for step in range(STEPS):
        share = min((step + 1) / 3, 1) * min((STEPS - step) / 10, 1)
        loss, objective = plain_loss(model, text.rows([text[rows * step + i] for i in range(rows)]))
        model.zero_grad()
        objective.backward()
        first_gradients = first_gradients or {n: p.grad.clone() for n, p in named.items()}
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(named.values(), CLIP).item())
        for group in adam.param_groups:
            group["lr"] = group["peak"] * share
        adam.step()
        with torch.no_grad():
            for name, parameter in hidden.items() if muon else ():
                plain_muon(name, parameter, momenta, 1e-3 * share)
    assert min(norms) > CLIP
    return losses, norms, first_gradients


def first_gradients(plan, norm):
    """After one step, the saved first moment is a fixed share of the clipped gradient."""
    state = StoredTensors(Location.of(plan.folder) / "checkpoints/step-00000001/training", "state")
    shares = {"mean": 0.1, "momentum": 0.05}
    moments = (key.split("/") for key in state.files)
    ours = {
        name: state[f"{name}/{kind}"] / shares[kind] * norm / CLIP
        for name, kind in moments
        if kind in shares
    }
    dense = ((name, tensor) for name, tensor in ours.items() if tensor.ndim < 3)
    theirs = dict(export_parameters(plan.model, dense))
    for layer in range(2 if plan.model.experts else 0):
        gate, up, down = (ours[f"blocks.{layer}.mlp.{part}"] for part in ("gate", "up", "down"))
        theirs[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = torch.cat([gate, up], dim=1)
        theirs[f"model.layers.{layer}.mlp.experts.down_proj"] = down
    return theirs


@pytest.fixture(scope="module")
def check(starts, shards, tmp_path_factory):
    references = {}

    def check(group, shape, optimizer, tolerance=1e-5, prepare=None, **settings):
        run = tmp_path_factory.mktemp("run")
        init = {"init": starts[shape]}
        plan = plan_for(run, shards, init, optimizer=optimizer, **SETTINGS | settings)
        group.train(plan, stop_at=1, prepare=prepare)
        group.train(plan, prepare=prepare)
        if (shape, optimizer) not in references:
            references[shape, optimizer] = plain_run(plan)
        losses, norms, gradients = references[shape, optimizer]

        rows = read_metrics(run)
        assert [row["loss"] for row in rows] == pytest.approx(losses, rel=tolerance)
        assert [row["grad_norm"] for row in rows] == pytest.approx(norms, rel=tolerance)
        ours = first_gradients(plan, rows[0]["grad_norm"])
        assert ours.keys() == gradients.keys()
        for name, expected in gradients.items():
            assert (ours[name] - expected).norm() <= tolerance * expected.norm(), name
        return plan

    return check


@pytest.mark.parametrize(
    ("stage", "optimizer", "shape"),
    [*itertools.product(range(4), ["adamw", "muon"], ["dense", "moe"])],
)
def test_two_workers_match_a_plain_loop(check, two, stage, optimizer, shape):
    check(two, shape, optimizer, zero_stage=stage)


@pytest.mark.parametrize(("stage", "optimizer"), [(0, "muon"), (1, "adamw"), (2, "muon")])
def test_expert_parallel(check, two, stage, optimizer):
    check(two, "moe", optimizer, zero_stage=stage, expert_parallel=2, workers=2)


def test_expert_parallel_within_data_parallel(check, tmp_path):
    four = Workers(4, tmp_path / "store")
    try:
        check(four, "moe", "muon", expert_parallel=2, workers=4, micro_batch=1)
    finally:
        four.close()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_offload_and_activation_checkpointing(check, two, stage):
    check(
        two, "moe", "muon", zero_stage=stage, offload_optimizer=True, activation_checkpointing=True
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_tied_head(check, two, stage):
    check(two, "tied", "muon", zero_stage=stage, sample_prompts=["At"])


@pytest.mark.parametrize("stage", [2, 3])
def test_small_buckets_and_files(check, two, stage):
    def shrink(patch):
        patch.setattr("tokenmill.training.muon.BUCKET_ELEMENTS", 2000)
        patch.setattr("tokenmill.training.zero.bucket_elements", lambda _: 3000)
        patch.setattr("tokenmill.checkpoint.tensor_files.FILE_BYTES", 100_000)
        patch.setattr("tokenmill.training.cross_entropy.logit_rows", lambda *_: 24)

    plan = check(two, "moe", "muon", prepare=shrink, zero_stage=stage)
    folder = plan.resume_point()[0]
    assert (folder / "model-00002.safetensors").exists()
    load_stock(folder)


@pytest.mark.parametrize(("shape", "stage"), [("dense", 3), ("moe", 2)])
def test_compiled_blocks(check, two, shape, stage):
    check(two, shape, "muon", zero_stage=stage, compile=True)


def test_long_rows_compiled_and_recomputed(one, starts, shards, tmp_path):
    settings = SETTINGS | {"sequence_length": 600, "batch_size": 1}
    ways = {"compile": True, "activation_checkpointing": True}
    plan = plan_for(tmp_path, shards, {"init": starts["dense"]}, **settings, **ways)
    one.train(plan)
    losses = [row["loss"] for row in read_metrics(tmp_path)]
    assert losses == pytest.approx(plain_run(plan)[0], rel=1e-4)


def test_bf16_with_split_and_offloaded_experts(two, starts, shards, tmp_path):
    """bf16 flips near ties in the router, so gradients are held to those of an unsplit bf16 run."""
    gradients = []
    for layout in ({}, {"expert_parallel": 2, "workers": 2, "offload_optimizer": True}):
        run, settings = tmp_path / str(len(layout)), SETTINGS | layout | {"precision": "bf16"}
        plan = plan_for(run, shards, {"init": starts["moe"]}, optimizer="muon", **settings)
        two.train(plan, stop_at=1)
        two.train(plan)
        rows = read_metrics(run)
        assert [row["loss"] for row in rows] == pytest.approx(plain_run(plan)[0], rel=1e-2)
        gradients.append(first_gradients(plan, rows[0]["grad_norm"]))
    for name, unsplit in gradients[0].items():
        assert (gradients[1][name] - unsplit).norm() <= 2e-2 * unsplit.norm(), name


@pytest.mark.parametrize("stage", range(4))
def test_bf16_stays_close_and_keeps_fp32_masters(check, two, stage):
    plan = check(two, "dense", "muon", tolerance=5e-2, zero_stage=stage, precision="bf16")
    folder = plan.resume_point()[0]
    weight = StoredTensors(folder, "model")["model.norm.weight"]
    master = StoredTensors(folder / "training", "state")["final_norm.weight/master"]
    assert_close(weight, master.bfloat16(), atol=0, rtol=0)
    assert not torch.equal(weight.float(), master)

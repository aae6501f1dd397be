import errno
import json
import os

import pytest
import torch

from tests.helpers import (
    build,
    load_stock,
    plan_for,
    read_metrics,
    save_stock,
    sentences,
    stock_model,
)
from tokenmill.checkpoint.manifest import checkpoint_folders
from tokenmill.errors import UserError
from tokenmill.model.decoder import Block, empty_decoder
from tokenmill.storage import Location
from tokenmill.text.tokenizer_training import train_tokenizer
from tokenmill.training.fragments import Fragment
from tokenmill.training.resume import check_resume

MOE = {"size": 1, "experts": 4}
SHORT = {
    "steps": 12,
    "sequence_length": 32,
    "batch_size": 6,
    "checkpoint_every": 4,
    "sample_prompts": [],
}


def losses(run):
    rows = read_metrics(run)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return [row["loss"] for row in rows]


def steps_kept(run):
    return sorted(int(folder.name[5:]) for folder in run.glob("checkpoints/*"))


@pytest.fixture(scope="module")
def whole(two, shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole")
    two.train(plan_for(run, shards, MOE, **SHORT))
    return run


def test_resuming_on_other_workers_stages_and_expert_splits(one, two, shards, whole, tmp_path):
    for workers, stop_at, layout in [
        (two, 3, {"zero_stage": 3}),
        (one, 6, {"zero_stage": 0, "micro_batch": 1}),
        (two, 9, {"expert_parallel": 2, "workers": 2}),
        (two, None, {"zero_stage": 1}),
    ]:
        workers.train(plan_for(tmp_path, shards, MOE, **SHORT | layout), stop_at)
    assert losses(tmp_path) == pytest.approx(losses(whole), rel=1e-4)


@pytest.mark.parametrize("file", ["training/state.safetensors", "tokenmill.json"])
def test_a_cut_checkpoint_is_passed_over(two, shards, whole, tmp_path, caplog, file):
    plan = plan_for(tmp_path, shards, MOE, **SHORT)
    two.train(plan, stop_at=8)
    cut = tmp_path / "checkpoints/step-00000008" / file
    cut.write_bytes(cut.read_bytes()[:100])
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 9, "lo')
    assert check_resume(plan) == 4
    assert "step-00000008" in caplog.text
    two.train(plan)
    assert losses(tmp_path) == losses(whole)


@pytest.mark.parametrize("failing", ["tokenmill.checkpoint.tensor_files.save_file", "os.fsync"])
def test_a_full_disk_on_one_rank_loses_no_checkpoint(two, shards, whole, tmp_path, failing):
    def fill_disk(patch):
        def refuse(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        if torch.distributed.get_rank() == 1:
            patch.setattr(failing, refuse)

    plan = plan_for(tmp_path, shards, MOE, **SHORT, keep_checkpoints=1)
    two.train(plan, stop_at=4)
    with pytest.raises(UserError, match="No space left"):
        two.train(plan, prepare=fill_disk)
    assert check_resume(plan) == 4
    assert steps_kept(tmp_path) == [4]
    two.train(plan)
    assert losses(tmp_path) == losses(whole)


def test_training_outlasts_an_outage_of_the_object_store(two, shards, whole, bucket):
    credentials = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}

    def refuse_step_4(patch):
        def publish(file, staged, original=Location.publish):
            if "step-00000004" in file.path:
                raise OSError("service unavailable")
            original(file, staged)

        patch.setattr(Location, "publish", publish)
        for name, value in credentials.items():
            patch.setenv(name, value)

    plan = plan_for(bucket / "run", shards, MOE, **SHORT)
    two.train(plan, stop_at=8, prepare=refuse_step_4)
    assert [folder.name for folder in checkpoint_folders(plan.folder)] == ["step-00000008"]
    two.train(plan, prepare=refuse_step_4)
    assert losses(plan.folder) == losses(whole)


def test_retention(one, shards, tmp_path):
    keep = {"checkpoint_every": 1, "keep_checkpoints": 2, "keep_every": 5}
    one.train(plan_for(tmp_path, shards, {"size": 1}, **SHORT | keep))
    assert steps_kept(tmp_path) == [5, 10, 11, 12]


@pytest.mark.parametrize(
    ("model", "train", "named"),
    [
        ({"experts": 8}, {}, "model.experts was 4 and is now 8"),
        ({}, {"seed": 1}, "train.seed was 0 and is now 1"),
        ({}, {"optimizer": "adamw"}, "train.optimizer was muon"),
        ({}, {"learning_rate": 0.5}, "train.learning_rate"),
    ],
)
def test_another_run_is_refused_with_the_difference(shards, whole, model, train, named):
    with pytest.raises(UserError, match=named):
        check_resume(plan_for(whole, shards, MOE | model, **SHORT | train))


def test_other_data_is_refused_and_more_steps_are_not(shards, whole, tokenizer, tmp_path):
    build([shards.parent / "rows.jsonl"], tokenizer, tmp_path / "other", validation_fraction=0.3)
    with pytest.raises(UserError, match="not what it was trained on"):
        check_resume(plan_for(whole, tmp_path / "other", MOE, **SHORT))
    assert check_resume(plan_for(whole, shards, MOE, **SHORT | {"steps": 20})) == 12


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/step-00000001/weights.pt"])
def test_another_tools_folder_is_left_alone(shards, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("theirs")
    for folder in (tmp_path, shards):
        with pytest.raises(UserError, match=r"another run\.dir"):
            check_resume(plan_for(folder, shards, MOE, **SHORT))


def test_at_stage_3_no_rank_gathers_more_than_one_block(two, shards, tmp_path):
    """While it initialises, trains, saves and loads."""
    plan = plan_for(tmp_path, shards, {"size": 1, "layers": 8}, **SHORT | {"zero_stage": 3})
    bound = sum(p.numel() for p in empty_decoder(plan.model).blocks[0].parameters())

    def watch(patch):
        blocks, build = [], Block.__init__

        def checking(function):
            def checked(*arguments):
                # A parameter that is not gathered has no elements.
                held = (p for block in blocks for p in block.parameters() if not p.is_meta)
                assert sum(p.numel() for p in held) <= bound
                return function(*arguments)

            return checked

        def build_and_note(block, *arguments):
            build(block, *arguments)
            blocks.append(block)

        patch.setattr(Block, "__init__", checking(build_and_note))
        for owner, method in [(Block, "forward"), (Fragment, "gather"), (Fragment, "assign")]:
            patch.setattr(owner, method, checking(getattr(owner, method)))

    two.train(plan, stop_at=2, prepare=watch)
    two.train(plan, stop_at=4, prepare=watch)
    whole_copies = plan_for(tmp_path, shards, {"size": 1, "layers": 8}, **SHORT)
    with pytest.raises(AssertionError):
        two.train(whole_copies, prepare=watch)


def test_another_initial_model_is_refused(one, shards, tokenizer, tmp_path):
    stock = stock_model("llama")
    init = {"init": save_stock(stock, tokenizer, tmp_path / "init")}
    one.train(plan_for(tmp_path / "run", shards, init, **SHORT), stop_at=1)
    stock.apply(lambda module: getattr(module, "reset_parameters", int)())
    save_stock(stock, tokenizer, tmp_path / "init")
    with pytest.raises(UserError, match="init_fingerprint"):
        check_resume(plan_for(tmp_path / "run", shards, init, **SHORT))


def test_shards_of_another_tokenizer_are_refused(shards, tmp_path):
    init = save_stock(stock_model("llama"), train_tokenizer(sentences(9), 300), tmp_path)
    with pytest.raises(UserError, match="another tokenizer"):
        plan_for(tmp_path / "run", shards, {"init": init})


def test_continuing_at_a_longer_length(one, shards, whole, tmp_path):
    stretched = {"init": str(whole), "rope_scaling": {"rope_type": "yarn", "factor": 4}}
    one.train(plan_for(tmp_path, shards, stretched, **SHORT | {"sequence_length": 128, "steps": 2}))
    assert losses(tmp_path)[0] < 0.7 * losses(whole)[0]
    config = load_stock(tmp_path / "checkpoints/step-00000002").config
    assert config.max_position_embeddings == 128
    assert config.rope_parameters["original_max_position_embeddings"] == 32


def test_continuing_gpt2_writes_gpt2(one, shards, tokenizer, tmp_path):
    stock = stock_model("gpt2")
    init = {"init": save_stock(stock, tokenizer, tmp_path / "gpt2")}
    one.train(plan_for(tmp_path / "run", shards, init, **SHORT | {"steps": 2}))
    trained = load_stock(tmp_path / "run/checkpoints/step-00000002").state_dict()
    for name, before in stock.state_dict().items():
        assert 0 < (trained[name] - before).abs().max() < 1e-3, name


def test_a_checkpoint_holds_no_pickle(whole):
    files = [file for file in (whole / "checkpoints/step-00000012").rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".safetensors", ".jinja", ".md"}
    manifest = json.loads((whole / "checkpoints/step-00000012/tokenmill.json").read_text())
    assert (manifest["format"], manifest["state"]["samples"]) == (1, 72)

"""Changing the weights of a running service."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import openai
import pytest
import torch

from tests.helpers import save_stock, sentences, stock_model, wait_until
from tests.serve.service import ADMIN_KEY, KEY, running
from tests.serve.traffic import answer_of, ask, save_variant, users
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.manifest import checkpoint_folder
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.text.tokenizer_training import train_tokenizer
from tokenmill_jobs.admin_job import send_order
from tokenmill_serve.startup import first_model

RELEASED = next(Path(__file__).parents[1].glob("platform/training/released/format-1/**/step-*"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tokenizer):
    return [save_variant(tmp_path_factory.mktemp("version"), tokenizer, n) for n in range(2)]


def order(service, action, key=ADMIN_KEY, **body):
    return send_order(f"http://127.0.0.1:{service.port}/v1", key, action, **body)["version"]


@pytest.mark.parametrize("room", ["for two", "for one"])
def test_each_answer_is_wholly_that_of_the_version_it_names(folders, room, monkeypatch):
    first, second = map(answer_of, folders)
    assert first[1] != second[1]
    with running(ModelFolder.open(folders[0])) as service:
        old, service.engine = weakref.ref(service.engine), None
        if room == "for one":
            held = service.replica._engines
            monkeypatch.setattr(
                "tokenmill.engine.loading.free_memory", lambda _: 0 if held else 1e9
            )
        with users(service.client, 3) as results:
            wait_until(lambda: results)
            assert order(service, "promote", model=folders[1]) == second[0]
            assert ask(service.client) == second
            wait_until(lambda: second in results and not gc.collect() and old() is None)
            assert order(service, "rollback") == first[0]
            assert ask(service.client) == first
    assert set(results) == {first, second}


def test_a_new_tokenizer_comes_with_its_version(folders, tmp_path):
    other = train_tokenizer(sentences(50), 270)
    with running(ModelFolder.open(folders[0])) as service:
        order(service, "promote", model=save_stock(stock_model("llama"), other, tmp_path))
        usage = service.client.completions.create(model="m", prompt="the otter swims").usage
    assert usage.prompt_tokens == len(other.encode_prompt("the otter swims"))


def test_a_bad_model_or_key_changes_nothing(folders, tokenizer, tmp_path):
    diverged = stock_model("qwen3")
    diverged.model.norm.weight.data[3] = torch.nan
    cut = shutil.copytree(folders[1], tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:9000])
    mistakes = {
        save_stock(diverged, tokenizer, tmp_path / "nan"): "diverged",
        str(cut.parent): "cannot be read",
        str(tmp_path / "none"): "not a model folder",
    }
    with running(ModelFolder.open(folders[0])) as service:
        for model, message in mistakes.items():
            with pytest.raises(UserError, match=message):
                order(service, "promote", model=model)
        with pytest.raises(UserError, match="refused the admin key"):
            order(service, "promote", KEY, model=folders[1])
        with pytest.raises(UserError, match="no earlier version"):
            order(service, "rollback")
        assert service.send("GET", "/v1/models", key=ADMIN_KEY).getresponse().status == 401
        assert ask(service.client) == answer_of(folders[0])


def test_a_promotion_mends_a_replica_whose_weights_are_gone(folders, tmp_path):
    folder = shutil.copytree(folders[0], tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"gone")
    with running(ModelFolder.open(str(folder))) as service:
        assert service.send("GET", "/health").getresponse().status == 503
        with pytest.raises(openai.InternalServerError, match="no engine is ready"):
            ask(service.client)
        order(service, "promote", model=folders[1])
        assert ask(service.client) == answer_of(folders[1])
        wait_until(lambda: service.send("GET", "/health").getresponse().status == 200)


def test_following_pausing_and_restarting(tmp_path):
    run, state = Location.of(tmp_path / "run"), Location.of(tmp_path / "state.json")

    def add_checkpoint(step, spoil=lambda folder: None):
        spoil(staged := shutil.copytree(RELEASED, tmp_path / "staged"))
        Path(run.path, "checkpoints").mkdir(parents=True, exist_ok=True)
        return str(staged.rename(checkpoint_folder(run, step).path))

    def serves(step):
        return f"run/step-{step:08d}@" in service.client.models.retrieve("m").version

    def garble(folder):
        file = folder / "model.safetensors"
        file.write_bytes(b"\xff" * file.stat().st_size)

    add_checkpoint(1)
    settings = {"model": str(run), "state": str(state), "follow_seconds": 0.02}
    with running(first_model(str(run), state, True), settings) as service:
        second = add_checkpoint(2)
        wait_until(lambda: serves(2))
        add_checkpoint(3, garble)
        wait_until(lambda: service.replica.report().failure)
        assert serves(2)
    with running(first_model(str(run), state, True), settings) as service:
        assert serves(2)
        pruned = add_checkpoint(4)
        wait_until(lambda: serves(4))
        add_checkpoint(5)
        wait_until(lambda: serves(5))
        shutil.rmtree(pruned)
        order(service, "rollback")
        add_checkpoint(6)
    assert json.loads(state.read())["sources"][-1] == second
    with running(first_model(str(run), state, True), settings) as service:
        assert service.client.completions.create(model="m", prompt=[5], max_tokens=1).choices
        assert serves(2)
        order(service, "promote", model=str(run))
        add_checkpoint(7)
        wait_until(lambda: serves(7))

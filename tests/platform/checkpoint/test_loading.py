import json

import pytest
import torch

from tests.helpers import save_stock, stock_model
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import check_weights, read_parameters
from tokenmill.errors import UserError
from tokenmill.storage import Location


@pytest.fixture
def folder(tmp_path, tokenizer):
    save_stock(stock_model("qwen3"), tokenizer, tmp_path)
    return tmp_path


def test_sharded_weights_equal_a_single_file(folder, tmp_path_factory, tokenizer):
    sharded = tmp_path_factory.mktemp("sharded")
    stock_model("qwen3").save_pretrained(sharded, max_shard_size="50KB")
    tokenizer.save(Location.of(sharded))
    assert not (sharded / "model.safetensors").exists()
    single, split = (dict(read_parameters(ModelFolder.open(str(f)))) for f in (folder, sharded))
    torch.testing.assert_close(single, split, atol=0, rtol=0)


def test_pickled_weights_are_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="convert its weights to safetensors"):
        check_weights(ModelFolder.open(str(folder)))


def test_cut_weights_are_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"model\.safetensors cannot be read"):
        check_weights(ModelFolder.open(str(folder)))


def test_a_config_that_contradicts_the_weights_is_named(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 80}))
    with pytest.raises(UserError, match=r"has shape \[72, 48\]"):
        check_weights(ModelFolder.open(str(folder)))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("runs/typo", "not a model folder"),
        ("/no/such/folder", "not a model folder"),
        ("runs", "no config.json"),
        ("runs/new", "no complete checkpoint"),
    ],
)
def test_wrong_names(tmp_path, monkeypatch, name, message):
    (tmp_path / "runs/new/checkpoints/step-00000001").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        ModelFolder.open(name)

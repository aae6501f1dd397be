import re

import pytest

from tokenmill.errors import UserError
from tokenmill.model.decoder import empty_decoder
from tokenmill.training.plan import resolve_sizes
from tokenmill.training.sizing import Examples, derive_shape
from tokenmill_jobs.config_files import PRESETS, load_config

YAML = """\
# Café
extends: tiny-moe
run:
  dir: 2024
train:
  learning_rate: 3e-4
  workers: 1:2
  steps: 10_000
  compile: no
  sample_prompts: [no, "null"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_yaml_means_what_it_looks_like(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text(YAML, encoding, newline="\r\n")
    config = load_config(str(tmp_path / "a.yaml"))
    train = config.train
    assert (config.run.dir, config.model.experts, config.model.size) == ("2024", 8, 2)
    assert (train.learning_rate, train.workers, train.steps) == (3e-4, (1, 2), 10_000)
    assert (train.compile, train.sample_prompts) == (False, ["no", "null"])


def test_overrides():
    overrides = ["run.dir=a #1: b", "data.inputs=[x, y]", "model.experts=null", "train.seed=3"]
    config = load_config("configs/tiny-moe.yaml", overrides)
    assert (config.run.dir, config.data.inputs) == ("a #1: b", ["x", "y"])
    assert (config.model.experts, config.train.seed) == (0, 3)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("train: {stepz: 1}", ["run.dir=r"], "train.stepz: unknown key"),
        ("", ["run.dir=r", "train.steps=many"], "train.steps: .*integer"),
        ("", ["run.dir=r", "train.workers=3:2"], "smaller first"),
        ("", ["run.dir=r", "model.rope_scaling={rope_type: yarn, factor: 2, beta: 1}"], "beta"),
        ("", ["steps"], "looks like train.steps=100"),
        ("train:\n  steps: 1\n  steps: 2", [], "line 3: steps is given twice"),
        ("train:\n\tsteps: 1", [], "line 2"),
        ("- a list", [], "must hold sections"),
        ("extends: a.yaml", [], "extends itself"),
        ("extends: huge", [], "neither a file nor a preset"),
    ],
)
def test_mistakes_are_named(tmp_path, text, overrides, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "a.yaml"), overrides)


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_makes_a_plan(preset):
    config = load_config(preset, ["run.dir=r"])
    base = None if config.train.objective == "pretrain" else derive_shape(config.model, 512, None)
    _, train, _ = resolve_sizes(config, base, 512, Examples(1000, 256, 100))
    assert min(train.steps, train.batch_size, train.learning_rate) > 0


@pytest.mark.parametrize(
    ("preset", "billions"), [("small", 0.125), ("1b", 1), ("7b", 7), ("moe-30b", 30)]
)
def test_presets_are_the_size_they_say(preset, billions):
    config = load_config(preset, ["run.dir=r"])
    decoder = empty_decoder(derive_shape(config.model, config.tokenizer.vocab_size, None))
    assert sum(p.numel() for p in decoder.parameters()) / 1e9 == pytest.approx(billions, rel=0.12)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("train.step", "train.steps"),
        ("steps", "train.steps"),
        ("train.lr", "train.learning_rate"),
        ("data.input", "data.inputs"),
        ("train.experts", "model.experts"),
        ("train.zzz", None),
    ],
)
def test_an_unknown_key_gets_the_nearest_known_one(given, meant):
    with pytest.raises(UserError, match=f"{given}: unknown key") as refusal:
        load_config("tiny", [f"{given}=3"])
    assert re.findall(r"Did you mean (.*)\?", str(refusal.value)) == [meant] * bool(meant)


def test_a_run_is_named_after_its_config():
    assert load_config("configs/tiny-moe.yaml").run.dir == "runs/tiny-moe"
    assert load_config("demo", ["run.wandb=disabled", "run.dir=null"]).run.dir == "runs/demo"

"""Folders as a released version wrote them must open in every later one. Never rewrite them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import plan_for, read_metrics
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import load_engine
from tokenmill.engine.request import SamplingParams
from tokenmill.training.resume import check_resume


@pytest.mark.parametrize(
    "released", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda path: path.name
)
def test_a_released_run_generates_and_resumes_as_it_did(one, released, tmp_path):
    folder = shutil.copytree(released, tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())
    model = ModelFolder.open(str(folder / "run"))
    prompt, greedy = (
        model.tokenizer.encode_prompt("At 3"),
        SamplingParams(max_tokens=8, temperature=0),
    )
    assert load_engine(model).generate([prompt], greedy) == [expected["greedy"]]

    plan = plan_for(folder / "run", folder / "shards", expected["model"], **expected["train"])
    assert check_resume(plan) == 20
    one.train(plan)
    losses = [row["loss"] for row in read_metrics(folder / "run")]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)

import json
import random
import signal

from tests.helpers import build, write_jsonl
from tokenmill.data.shards import DataManifest
from tokenmill.storage import Location


def test_a_killed_build_resumes_on_ray_and_gives_the_same_shards(
    tokenmill, shards, tokenizer, tmp_path
):
    chance = random.Random(0)
    texts = [f"{chance.random()} " * 2000 for _ in range(500)]
    corpus, out = write_jsonl(tmp_path / "rows.jsonl", texts + texts[:9]), tmp_path / "out"
    command = ["data", "build", corpus, "--tokenizer", shards / "tokenizer", "--out", out]
    command += ["--dedup=near", "--json"]

    first = tokenmill(*command, "--workers=1")
    first.wait_for(lambda: any(out.glob(".work-*/*.json")))
    first.finish(status=-signal.SIGKILL, send=signal.SIGKILL)
    second = tokenmill(*command, "--workers=2").finish()
    assert "Resuming" in second.stderr
    assert json.loads(second.stdout)["exact_duplicates"] == 9
    whole = build([corpus], tokenizer, tmp_path / "whole", 0.01, dedup="near")
    assert DataManifest.read(Location.of(out)) == whole

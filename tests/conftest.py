import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.helpers import build, sentences, small_tokenizer, write_jsonl

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tokenizer():
    return small_tokenizer()


@pytest.fixture(scope="session")
def shards(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("corpus")
    corpus = write_jsonl(folder / "rows.jsonl", [{"text": text} for text in sentences(150, seed=1)])
    build([corpus], tokenizer, folder / "shards")
    return folder / "shards"

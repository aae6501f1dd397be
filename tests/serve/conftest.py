import pytest

from tests.helpers import SMOL, save_stock, stock_model
from tests.serve.service import CONTEXT, running
from tokenmill.checkpoint.folder import ModelFolder


@pytest.fixture(scope="session")
def stock():
    return stock_model("qwen3", max_position_embeddings=CONTEXT, vocab_size=340)


@pytest.fixture(scope="session")
def model(tmp_path_factory, stock, tokenizer):
    return ModelFolder.open(save_stock(stock, tokenizer, tmp_path_factory.mktemp("model")))


@pytest.fixture
def service(model):
    with running(model) as service:
        yield service


@pytest.fixture(scope="session")
def smol():
    """A real model, whose template ignores tools and whose tokenizer has no token for a call."""
    with running(ModelFolder.open(SMOL), quantize="int8", kv_tokens=4096) as service:
        yield service

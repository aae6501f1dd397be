import pytest

from tests.helpers import save_stock, stock_model
from tokenmill.checkpoint.folder import ModelFolder


@pytest.fixture(scope="session")
def model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    return ModelFolder.open(save_stock(stock_model("qwen3"), tokenizer, folder))

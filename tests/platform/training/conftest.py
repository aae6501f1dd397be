import pytest

from tests.helpers import build, save_stock, stock_model, write_jsonl
from tests.platform.training.tuning import chats, pairs


@pytest.fixture(scope="session")
def tuning(tmp_path_factory, tokenizer):
    """A folder of random models, and of chats and pairs with their shards."""
    folder = tmp_path_factory.mktemp("tuning")
    for name, rows in (("chats", chats(60)), ("pairs", pairs(60))):
        build([write_jsonl(folder / f"{name}.jsonl", rows)], tokenizer, folder / name, 0.2)
    for family in ("llama", "qwen2", "qwen3_moe", "gpt2"):
        dropout = (
            dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
            if family == "gpt2"
            else {}
        )
        save_stock(stock_model(family, vocab_size=340, **dropout), tokenizer, folder / family)
    return folder

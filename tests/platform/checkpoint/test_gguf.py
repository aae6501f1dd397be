"""Exports, read back by transformers, and run by llama-server if that is on the PATH."""

import json
import shutil
import subprocess
import urllib.request

import pytest
import torch
import transformers

from benchmarks.servers import Server
from tests.helpers import (
    GPT2,
    SMOL,
    load_stock,
    save_stock,
    sentences,
    stock_model,
    wait_until,
    worst_greedy_gap,
)
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.gguf_file import export_gguf
from tokenmill.errors import UserError
from tokenmill.machine import free_port
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer

TEXT = " ".join(sentences(3)) + "  It's 12345\n\n\tCafé 日本語 🙂"
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = [("llama", {}), ("qwen3", {}), ("qwen3_moe", {"norm_topk_prob": True}), ("gpt2", {})]
VARIANTS = [
    ("qwen2", {}),
    ("mistral", {}),
    ("mixtral", {"num_local_experts": 4}),
    ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    ("qwen3", {"rope_parameters": SCALED | {"rope_type": "yarn"}, "tie_word_embeddings": True}),
    ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
]
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")


def export(model, folder, weight_type=None):
    export_gguf(ModelFolder.open(model), Location.of(folder / "model.gguf"), weight_type)
    return folder / "model.gguf"


@pytest.mark.parametrize(("model_type", "settings"), FAMILIES)
def test_transformers_reads_back_the_same_model(tmp_path, tokenizer, model_type, settings):
    stock = stock_model(model_type, head_dim=12, vocab_size=340, **settings)
    file = export(save_stock(stock, tokenizer, tmp_path / "source"), tmp_path)
    # In the other families, transformers overlooks some of the file's sizes.
    given = {} if model_type == "llama" else {"config": stock.config}
    read = type(stock).from_pretrained(tmp_path, gguf_file=file.name, **given)
    ids = torch.tensor([tokenizer.encode_prompt(TEXT)[:100]])
    torch.testing.assert_close(read.eval()(ids).logits, stock(ids).logits, atol=1e-4, rtol=0)
    if model_type == "qwen3":  # whose split transformers assumes, and which is ours
        splitter = transformers.AutoTokenizer.from_pretrained(tmp_path, gguf_file=file.name)
        assert splitter(TEXT).input_ids == tokenizer.encode_prompt(TEXT)


def check_llama_server(model, stock, file, tolerance):
    port, folder = free_port(), ModelFolder.open(model)
    tokens = folder.tokenizer.encode_prompt(TEXT)

    def post(route, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{server.url}/{route}", json.dumps(body).encode(), headers
        )
        return json.load(urllib.request.urlopen(request))["tokens"]

    command = ["llama-server", "-m", file, "--port", str(port), "-np", "1", "-t", "1", "-c", "256"]
    with subprocess.Popen([*command, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]) as process:
        try:
            server = Server(process, port)
            wait_until(lambda: process.poll() is not None or server.is_healthy())
            assert post("tokenize", {"content": TEXT, "add_special": True}) == tokens
            greedy = {"temperature": 0, "n_predict": 30, "return_tokens": True}
            continuation = post("completion", {"prompt": tokens[:60], **greedy})
        finally:
            process.terminate()
    assert len(continuation) > 5
    assert worst_greedy_gap(stock, tokens[:60], continuation, folder.vocabulary) < tolerance


@needs_llama_cpp
@pytest.mark.parametrize(("model_type", "settings"), FAMILIES + VARIANTS)
def test_llama_cpp_gives_the_same_tokens_and_greedy_text(tmp_path, tokenizer, model_type, settings):
    stock = stock_model(model_type, **settings)
    model = save_stock(stock, tokenizer, tmp_path / "source")
    check_llama_server(model, stock, export(model, tmp_path), 5e-3)


@needs_llama_cpp
@pytest.mark.parametrize(("name", "weight_type"), [(SMOL, None), (SMOL, "q8_0"), (GPT2, "f16")])
def test_llama_cpp_runs_hub_models(tmp_path, name, weight_type):
    tolerance = 0.3 if weight_type == "q8_0" else 0.05
    check_llama_server(name, load_stock(name), export(name, tmp_path, weight_type), tolerance)


def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, tokenizer):
    with pytest.raises(UserError, match="norm_topk_prob"):
        export(save_stock(stock_model("qwen3_moe"), tokenizer, tmp_path / "a"), tmp_path)
    described = json.loads(tokenizer.files["tokenizer.json"]) | {
        "normalizer": {"type": "Lowercase"}
    }
    other = Tokenizer(tokenizer.files | {"tokenizer.json": json.dumps(described).encode()})
    with pytest.raises(UserError, match="tokenizer cannot be exported"):
        export(save_stock(stock_model("llama"), other, tmp_path / "b"), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]

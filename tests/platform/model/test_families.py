import json

import pytest
import torch
from torch.testing import assert_close

from tests.helpers import load_decoder, load_stock, save_stock, stock_model
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.load import StoredTensors, read_parameters
from tokenmill.errors import UserError
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.model.config_json import read_config, write_config
from tokenmill.model.rope import rope_frequencies
from tokenmill.model.weight_names import export_parameters
from tokenmill.storage import Location
from tokenmill.training.attention import document_attention
from tokenmill.training.config import Config
from tokenmill.training.plan import resolve_sizes


def scaled(rope_type, **settings):
    return {
        "rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, "factor": 4.0, **settings}
    }


TRAINED = {"original_max_position_embeddings": 32}
VARIANTS = [
    ("llama", {}),
    ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("llama", scaled("linear")),
    ("llama", scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    ("qwen3", {}),
    ("qwen3", scaled("yarn", **TRAINED)),
    ("qwen3", scaled("yarn", beta_fast=4, beta_slow=2, attention_factor=1.3, **TRAINED)),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 3}),
    ("qwen2", {}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("mistral", {"sliding_window": None}),
    ("mistral", {"sliding_window": 100}),
    ("mixtral", {"num_local_experts": 4}),
    ("gpt2", {}),
]


def logits_of(decoder, tokens, positions):
    attend = document_attention(positions[None], decoder.head_weight.dtype, flex=False)
    return decoder.logits(decoder(tokens, positions, attend).hidden)


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS)
def test_packed_documents_give_stock_logits(tmp_path, tokenizer, model_type, changes):
    stock = stock_model(model_type, **changes)
    stock.save_pretrained(tmp_path, max_shard_size="60kB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    tokenizer.save(Location.of(tmp_path))
    decoder = load_decoder(ModelFolder.open(str(tmp_path)), ReferenceKernels())
    assert decoder.config.parameters == stock.num_parameters()
    documents = [torch.randint(384, (length,)) for length in (90, 1, 20)]
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    with torch.no_grad():
        expected = torch.cat([stock(document[None]).logits[0] for document in documents])
    assert_close(logits_of(decoder, torch.cat(documents), positions), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS)
def test_what_we_write_is_the_same_stock_model(tmp_path, tokenizer, model_type, changes):
    stock = stock_model(model_type, **changes)
    model = ModelFolder.open(save_stock(stock, tokenizer, tmp_path))
    stored = StoredTensors(model.location, "model")
    exported = dict(export_parameters(model.config, read_parameters(model)))
    assert_close(exported, {name: stored[name] for name in stored.files}, atol=0, rtol=0)

    (tmp_path / "config.json").write_text(json.dumps(write_config(model.config)))
    assert ModelFolder.open(str(tmp_path)).config == model.config
    tokens = torch.randint(384, (1, 100))
    assert_close((ours := load_stock(tmp_path))(tokens).logits, stock(tokens).logits)
    assert type(ours) is type(stock)


def test_a_model_is_never_run_beyond_its_sliding_window():
    stored = stock_model("mistral", sliding_window=40).config.to_dict()
    assert read_config(stored).context == 40
    del stored["sliding_window"]
    base = read_config(stored | {"max_position_embeddings": 9000})
    assert base.context == 4096  # transformers' default
    config = Config(run={"dir": "."}, model={"init": "."}, train={"sequence_length": 8192})
    with pytest.raises(UserError, match="sliding_window=4096"):
        resolve_sizes(config, base, 0, None)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architectures": ["Qwen3MoeForSequenceClassification"]}, "SequenceClassification"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (scaled("dynamic"), "rope_type"),
        (scaled("yarn", mscale=2), "mscale"),
    ],
)
def test_unsupported_features_are_refused_by_name(change, named):
    with pytest.raises(UserError, match=named):
        read_config(stock_model("qwen3_moe").config.to_dict() | change)


def test_rope_angles_stay_fp32_in_a_bf16_model(tmp_path, tokenizer):
    seen = []

    class Watching(ReferenceKernels):
        def rotate(self, x, rotation):
            seen.append(rotation)
            return super().rotate(x, rotation)

    model = ModelFolder.open(save_stock(stock_model("qwen3"), tokenizer, tmp_path))
    decoder, positions = load_decoder(model, Watching()).bfloat16(), torch.tensor([4097, 4098])
    decoder(positions % 7, positions, lambda layer: lambda queries, keys, values: queries)
    angles = positions[:, None].double() * rope_frequencies(model.config, positions.device)[0]
    assert_close(seen[0][:, 0], angles.cos().float(), atol=5e-4, rtol=0)


def test_flex_attention_sees_what_the_mask_does():
    positions = torch.tensor([[*range(100), *range(50)], [*range(3), *range(147)]])
    queries, (keys, values) = torch.randn(300, 4, 16), torch.randn(2, 300, 2, 16)
    with pytest.warns(UserWarning, match="without torch.compile"):
        flex = document_attention(positions, torch.float32, flex=True)(0)(queries, keys, values)
    masked = document_attention(positions, torch.float32, flex=False)(0)(queries, keys, values)
    assert_close(flex, masked)


def test_long_rows_go_by_documents_and_see_what_the_mask_does(monkeypatch):
    lengths = [[300, 3, 1, 90, 200, 6], [1, 1, 550, *[1] * 48]]
    positions = torch.stack([torch.cat([*map(torch.arange, row)]) for row in lengths])
    inputs = [torch.randn(1200, heads, 16, requires_grad=True) for heads in (4, 2, 2)]

    def with_gradients():
        mixed = document_attention(positions, torch.float32, flex=False)(0)(*inputs)
        return mixed, *torch.autograd.grad(mixed.square().sum(), inputs)

    by_documents = with_gradients()
    monkeypatch.setattr("tokenmill.training.attention.masks_whole_rows", lambda *_: True)
    assert_close(by_documents, with_gradients(), atol=1e-4, rtol=1e-4)

"""Model families as rows of a table: what `config.json` calls our fields, and where weights are."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    keys: Mapping[str, str]  # our field -> its key in config.json
    defaults: Mapping[str, Any]  # our field -> its value where the file has no such key
    fixed: Mapping[str, Any]  # our field -> the one value it has in this family
    supported: Mapping[str, Any]  # key in config.json -> the one value the decoder implements
    # Our module -> its stored name. Modules that share a name are stored joined, in this order.
    modules: Mapping[str, str]
    base_prefix: str  # which folders saved without a head leave out
    transposed_blocks: bool = False

    def describes(self, architecture: object) -> bool:
        """A folder saved without a head still has one if that is tied."""
        return architecture == self.architecture or str(architecture).endswith("Model")


_DENSE = {"experts": 0, "experts_per_token": 0, "normalize_routing": False}

_LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    keys={
        "vocab_size": "vocab_size",
        "context": "max_position_embeddings",
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "mlp_width": "intermediate_size",
        "tie_head": "tie_word_embeddings",
        "norm_eps": "rms_norm_eps",
        "attention_bias": "attention_bias",
        "mlp_bias": "mlp_bias",
        "rope_theta": "rope_theta",
        "rope_scaling": "rope_scaling",
    },
    defaults={"context": 2048},
    fixed={"norm": "rms", "gated_mlp": True, "qk_norm": False, "output_bias": True, **_DENSE},
    supported={"hidden_act": "silu"},
    modules={
        "embedding": "model.embed_tokens",
        "blocks.{layer}.attention_norm": "model.layers.{layer}.input_layernorm",
        "blocks.{layer}.attention.query": "model.layers.{layer}.self_attn.q_proj",
        "blocks.{layer}.attention.key": "model.layers.{layer}.self_attn.k_proj",
        "blocks.{layer}.attention.value": "model.layers.{layer}.self_attn.v_proj",
        "blocks.{layer}.attention.output": "model.layers.{layer}.self_attn.o_proj",
        "blocks.{layer}.mlp_norm": "model.layers.{layer}.post_attention_layernorm",
        "blocks.{layer}.mlp.gate": "model.layers.{layer}.mlp.gate_proj",
        "blocks.{layer}.mlp.up": "model.layers.{layer}.mlp.up_proj",
        "blocks.{layer}.mlp.down": "model.layers.{layer}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    base_prefix="model.",
)

_QWEN3 = dataclasses.replace(
    _LLAMA,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={"context": 32768, "head_dim": 128},
    fixed={**_LLAMA.fixed, "qk_norm": True, "mlp_bias": False},
    supported={**_LLAMA.supported, "use_sliding_window": False},
    modules={
        **_LLAMA.modules,
        "blocks.{layer}.attention.query_norm": "model.layers.{layer}.self_attn.q_norm",
        "blocks.{layer}.attention.key_norm": "model.layers.{layer}.self_attn.k_norm",
    },
)

_QWEN3_MOE = dataclasses.replace(
    _QWEN3,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    keys={
        **_QWEN3.keys,
        "mlp_width": "moe_intermediate_size",
        "experts": "num_experts",
        "experts_per_token": "num_experts_per_tok",
        "normalize_routing": "norm_topk_prob",
    },
    defaults={"context": 32768, "experts": 128, "experts_per_token": 8},
    fixed={field: value for field, value in _QWEN3.fixed.items() if field not in _DENSE},
    supported={**_QWEN3.supported, "decoder_sparse_step": 1, "mlp_only_layers": []},
    modules={
        **_QWEN3.modules,
        "blocks.{layer}.mlp.router": "model.layers.{layer}.mlp.gate",
        "blocks.{layer}.mlp.gate": "model.layers.{layer}.mlp.experts.{expert}.gate_proj",
        "blocks.{layer}.mlp.up": "model.layers.{layer}.mlp.experts.{expert}.up_proj",
        "blocks.{layer}.mlp.down": "model.layers.{layer}.mlp.experts.{expert}.down_proj",
    },
)

_QWEN2 = dataclasses.replace(
    _LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={"context": 32768},
    fixed={**_LLAMA.fixed, "attention_bias": True, "output_bias": False, "mlp_bias": False},
    supported=_QWEN3.supported,
)

_MISTRAL = dataclasses.replace(
    _LLAMA,
    model_type="mistral",
    architecture="MistralForCausalLM",
    keys={**_LLAMA.keys, "sliding_window": "sliding_window"},
    defaults={"context": 131072, "kv_heads": 8, "sliding_window": 4096},
    fixed={**_LLAMA.fixed, "attention_bias": False, "mlp_bias": False},
)

_MIXTRAL_MLP = "model.layers.{layer}.block_sparse_moe"
_MIXTRAL = dataclasses.replace(
    _MISTRAL,
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    keys={
        **_MISTRAL.keys,
        "experts": "num_local_experts",
        "experts_per_token": "num_experts_per_tok",
    },
    defaults={
        "context": 131072,
        "kv_heads": 8,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "experts": 8,
        "experts_per_token": 2,
    },
    fixed={
        **{field: value for field, value in _MISTRAL.fixed.items() if field not in _DENSE},
        "normalize_routing": True,
    },
    modules={
        **_LLAMA.modules,
        "blocks.{layer}.mlp.router": _MIXTRAL_MLP + ".gate",
        "blocks.{layer}.mlp.gate": _MIXTRAL_MLP + ".experts.{expert}.w1",
        "blocks.{layer}.mlp.up": _MIXTRAL_MLP + ".experts.{expert}.w3",
        "blocks.{layer}.mlp.down": _MIXTRAL_MLP + ".experts.{expert}.w2",
    },
)

_GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    keys={
        "vocab_size": "vocab_size",
        "context": "n_positions",
        "width": "n_embd",
        "layers": "n_layer",
        "heads": "n_head",
        "mlp_width": "n_inner",
        "tie_head": "tie_word_embeddings",
        "norm_eps": "layer_norm_epsilon",
    },
    defaults={"context": 1024, "tie_head": True, "norm_eps": 1e-5},
    fixed={
        "norm": "layer",
        "gated_mlp": False,
        "qk_norm": False,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_theta": None,
        **_DENSE,
    },
    supported={
        "activation_function": "gelu_new",
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    modules={
        "embedding": "transformer.wte",
        "position_embedding": "transformer.wpe",
        "blocks.{layer}.attention_norm": "transformer.h.{layer}.ln_1",
        "blocks.{layer}.attention.query": "transformer.h.{layer}.attn.c_attn",
        "blocks.{layer}.attention.key": "transformer.h.{layer}.attn.c_attn",
        "blocks.{layer}.attention.value": "transformer.h.{layer}.attn.c_attn",
        "blocks.{layer}.attention.output": "transformer.h.{layer}.attn.c_proj",
        "blocks.{layer}.mlp_norm": "transformer.h.{layer}.ln_2",
        "blocks.{layer}.mlp.up": "transformer.h.{layer}.mlp.c_fc",
        "blocks.{layer}.mlp.down": "transformer.h.{layer}.mlp.c_proj",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    base_prefix="transformer.",
    transposed_blocks=True,
)

FAMILIES = {
    family.model_type: family
    for family in (_LLAMA, _QWEN2, _QWEN3, _QWEN3_MOE, _MISTRAL, _MIXTRAL, _GPT2)
}


def family_of(config: ModelConfig) -> Family:
    if config.family:
        return FAMILIES[config.family]
    for family in FAMILIES.values():
        if all(getattr(config, field) == value for field, value in family.fixed.items()):
            return family
    raise UserError("no stock architecture has this shape: with one expert a token, keep qk_norm")

"""Exports a model as one GGUF file for llama.cpp. What that would run differently is refused."""

from collections.abc import Iterator

import gguf
import numpy as np
import torch
from torch import Tensor

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.checkpoint.gguf_tokenizer import add_tokenizer
from tokenmill.checkpoint.load import read_parameters
from tokenmill.errors import UserError
from tokenmill.model.config import ModelConfig
from tokenmill.model.families import family_of
from tokenmill.model.rope import rope_frequencies, unscaled_frequencies
from tokenmill.model.weight_names import export_parameters
from tokenmill.storage import Location

_OWN_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_KEPT_IN_FP32 = ("ffn_gate_inp.weight", "position_embd.weight")  # as llama.cpp requires


def export_gguf(model: ModelFolder, target: Location, weight_type: str | None = None) -> None:
    """`weight_type` is a name such as f16 or q8_0. By default the weights keep theirs."""
    if target.is_folder():
        raise UserError(f"{target} is a folder: name the file to write, such as model.gguf")
    if target.exists():
        raise UserError(f"{target} already exists: remove it, or choose another --out")
    family = family_of(model.config).model_type
    architecture = "llama" if family in ("mistral", "mixtral") else family.replace("_", "")
    if obstacle := _obstacle(model.config, architecture):
        raise UserError(f"llama.cpp cannot run this model as it is: it has {obstacle}")
    weight_type = (weight_type or _OWN_TYPES[next(read_parameters(model))[1].dtype]).upper()

    writer = gguf.GGUFWriter(None, architecture, use_temp_file=True)
    writer.add_file_type(
        gguf.LlamaFileType[f"{'ALL' if weight_type == 'F32' else 'MOSTLY'}_{weight_type}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(model.vocabulary)
    _add_shape(writer, model.config)
    add_tokenizer(writer, model)
    for name, tensor in _tensors(model, architecture):
        _add_tensor(writer, name, tensor, gguf.GGMLQuantizationType[weight_type])
    staged = target.staging_path()
    try:
        writer.write_header_to_file(staged)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        target.publish(staged)
    finally:
        staged.unlink(missing_ok=True)


def _obstacle(config: ModelConfig, architecture: str) -> str | None:
    scaling = config.rope_scaling
    if config.experts and not config.normalize_routing:
        return "experts whose weights are not normalised (norm_topk_prob)"
    if config.qk_norm and config.attention_bias:
        return "attention_bias"
    if scaling and scaling.rope_type == "llama3" and architecture != "llama":
        return "llama3 RoPE scaling outside the Llama family"
    if scaling and scaling.rope_type == "yarn":
        usual = (scaling.beta_fast or 32, scaling.beta_slow or 1) == (32, 1)
        if scaling.attention_factor or not usual:
            return "YaRN with its own beta_fast, beta_slow or attention_factor"
    return None


def _add_shape(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    if config.norm == "rms":
        writer.add_layer_norm_rms_eps(config.norm_eps)
    else:
        writer.add_layer_norm_eps(config.norm_eps)
    if config.rope_theta is not None:
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_theta)
    if (scaling := config.rope_scaling) and scaling.rope_type != "llama3":
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling.rope_type))
        writer.add_rope_scaling_factor(scaling.factor)
        writer.add_rope_scaling_orig_ctx_len(
            scaling.original_max_position_embeddings or config.context
        )
    if config.experts:
        writer.add_expert_count(config.experts)
        writer.add_expert_used_count(config.experts_per_token)
        writer.add_expert_feed_forward_length(config.mlp_width)


def _tensors(model: ModelFolder, architecture: str) -> Iterator[tuple[str, Tensor]]:
    config = model.config
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.layers)
    for stored, tensor in export_parameters(config, read_parameters(model), as_stored=False):
        name = names.get_name(stored.replace(".{expert}", ""), try_suffixes=(".weight", ".bias"))
        assert name, stored
        if name in ("token_embd.weight", "output.weight"):
            tensor = tensor[: model.vocabulary]  # llama.cpp would draw the padding too
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # For this family alone, llama.cpp turns each channel with its neighbour.
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        yield name, tensor
    if config.rope_scaling and config.rope_scaling.rope_type == "llama3":
        scaled, _ = rope_frequencies(config, torch.device("cpu"))
        yield "rope_freqs.weight", unscaled_frequencies(config) / scaled


def _add_tensor(
    writer: gguf.GGUFWriter, name: str, tensor: Tensor, kind: gguf.GGMLQuantizationType
) -> None:
    if tensor.ndim == 1 or name.endswith(_KEPT_IN_FP32):
        kind = gguf.GGMLQuantizationType.F32
    elif tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:  # its rows are not whole blocks
        kind = gguf.GGMLQuantizationType.F16
    stored = gguf.quantize(np.ascontiguousarray(tensor.float().numpy()), kind)
    writer.add_tensor(name, stored, raw_dtype=kind)

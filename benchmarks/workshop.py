"""Inputs that nothing was tuned on: models of other shapes, an adapter, and chats."""

import json
from pathlib import Path

import peft
import torch
import transformers

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.storage import Location

BASE, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_COMMON = {"vocab_size": 49152, "max_position_embeddings": 8192, "num_key_value_heads": 2}
SHAPES = {
    "wide": transformers.Qwen2Config(
        hidden_size=896, num_hidden_layers=6, num_attention_heads=14, intermediate_size=4864
    ),
    "moe": transformers.Qwen3MoeConfig(
        hidden_size=640,
        num_hidden_layers=6,
        num_attention_heads=8,
        head_dim=128,
        moe_intermediate_size=256,
        num_experts=32,
        num_experts_per_tok=4,
        norm_topk_prob=True,
    ),
}


def fill(folder: Path, chats: Path) -> None:
    """The models have random weights, so they are timed without speculation."""
    torch.manual_seed(0)
    for name, config in SHAPES.items():
        config.update(_COMMON | {"tie_word_embeddings": True, "eos_token_id": 2})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder / name)
        ModelFolder.open(CHAT).tokenizer.save(Location.of(folder / name))
    lora = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(CHAT)
    peft.get_peft_model(base, lora).save_pretrained(folder / "adapter")
    rows = [json.loads(line) for line in chats.open()]
    for name, own in {"few": rows[:16], "many": rows}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    (folder / "principles.txt").write_text("Be brief.\n")

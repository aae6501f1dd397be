"""Describes a tokenizer to llama.cpp, which has its own code for each way of splitting text."""

import json
from typing import Any

import gguf

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.errors import UserError
from tokenmill.text.splits import split_name


def add_tokenizer(writer: gguf.GGUFWriter, model: ModelFolder) -> None:
    tokenizer = model.tokenizer
    described = json.loads(tokenizer.backend.to_str())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_split_name(described))

    added = tokenizer.backend.get_added_tokens_decoder()
    for extra in added.values():
        if extra.lstrip or extra.rstrip or extra.single_word:
            raise UserError(f"llama.cpp would not treat the spaces around {extra.content} alike")
    if not 1 <= len(model.stop_tokens) <= 3:
        raise UserError("llama.cpp takes one to three end tokens: edit the model's eos_token_id")
    texts = [tokenizer.backend.id_to_token(token) for token in range(model.vocabulary)]
    kinds = [gguf.TokenType.UNUSED if text is None else gguf.TokenType.NORMAL for text in texts]
    for index in filter(len(texts).__gt__, added):
        kinds[index] = (
            gguf.TokenType.CONTROL if added[index].special else gguf.TokenType.USER_DEFINED
        )
    writer.add_token_list([text or f"[PAD{token}]" for token, text in enumerate(texts)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])

    end, *other_ends = sorted(model.stop_tokens, key=lambda token: token != tokenizer.eos_id)
    writer.add_eos_token_id(end)
    for add, token in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), other_ends, strict=False
    ):
        add(token)
    # Without one, llama.cpp takes token 11 for the start token.
    named_start = tokenizer.backend.token_to_id(tokenizer.named_tokens.get("bos_token", ""))
    writer.add_bos_token_id([*tokenizer.bos_ids, end if named_start is None else named_start][0])
    writer.add_add_bos_token(bool(tokenizer.bos_ids))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _split_name(described: dict[str, Any]) -> str:
    name, model = split_name(described), described["model"]
    # With Llama 3's split alone, a word that is in the vocabulary skips the merges.
    if name is None or model["type"] != "BPE" or model["ignore_merges"] != (name == "llama-bpe"):
        raise UserError(
            "this tokenizer cannot be exported: only byte-level BPE that splits text as tokenmill, "
            "GPT-2, SmolLM, Qwen or Llama 3 does"
        )
    return name

"""Trains a byte-level BPE tokenizer."""

import itertools
import json
import re
from collections.abc import Iterable
from typing import ClassVar

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenmill.artifacts import Manifest
from tokenmill.errors import UserError
from tokenmill.text.tokenizer import Tokenizer, word_ends

END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
SPECIAL_TOKENS = [
    *(END_OF_TEXT, TURN_START, TURN_END),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
]
MIN_VOCAB_SIZE, MAX_VOCAB_SIZE = 256 + len(SPECIAL_TOKENS), 1 << 20

# The split of the Qwen models, whose shape we train: other runtimes accept only splits they know.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONG_WORD = re.compile(r"(\S{1000})")
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class TokenizerManifest(Manifest):
    KIND: ClassVar[str] = "tokenizer"
    FORMAT: ClassVar[int] = 1

    inputs: str  # a fingerprint of the input files and settings
    vocab_size: int


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """The vocabulary comes out smaller if the text has too few distinct words to fill it."""
    if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(f"the vocabulary size must be from {MIN_VOCAB_SIZE} to {MAX_VOCAB_SIZE:,}")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Merging takes time quadratic in a word's length, and a genome is one word.
    passages = (
        part
        for text in texts
        for start, end in itertools.pairwise([0, *word_ends(text), len(text)])
        for part in _LONG_WORD.split(text[start:end])
    )
    backend.train_from_iterator(passages, trainer)
    if backend.get_vocab_size() == MIN_VOCAB_SIZE < vocab_size:
        raise UserError("the inputs hold no text to train a tokenizer on")
    settings = {
        # Under any other class, transformers swaps in that family's own normaliser.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
        "clean_up_tokenization_spaces": False,
    }
    return Tokenizer(
        {
            "tokenizer.json": backend.to_str().encode(),
            "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
            "chat_template.jinja": _CHAT_TEMPLATE.encode(),
        }
    )

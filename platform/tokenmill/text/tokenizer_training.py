"""Trains a byte-level tokenizer: BPE, or a unigram model as SentencePiece has."""

import itertools
import json
import re
from collections.abc import Iterable
from typing import ClassVar, Literal

import tokenizers
from pydantic import Field
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenmill.artifacts import Manifest
from tokenmill.errors import UserError
from tokenmill.text.splits import SPLIT
from tokenmill.text.tokenizer import Tokenizer, word_ends

END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
SPECIAL_TOKENS = [
    *(END_OF_TEXT, TURN_START, TURN_END),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
]
MIN_VOCAB_SIZE, MAX_VOCAB_SIZE = 256 + len(SPECIAL_TOKENS), 1 << 20

Algorithm = Literal["bpe", "unigram"]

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
    bytes_per_token: dict[str, float] = Field(default_factory=dict)  # by source


def train_tokenizer(
    texts: Iterable[str], vocab_size: int, algorithm: Algorithm = "bpe"
) -> Tokenizer:
    """The vocabulary comes out smaller if the text has too few distinct words to fill it."""
    if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise UserError(f"the vocabulary size must be from {MIN_VOCAB_SIZE} to {MAX_VOCAB_SIZE:,}")
    # Merging takes time quadratic in a word's length, and a genome is one word.
    passages: Iterable[str] = (
        part
        for text in texts
        for start, end in itertools.pairwise([0, *word_ends(text), len(text)])
        for part in _LONG_WORD.split(text[start:end])
    )
    if algorithm == "unigram":
        # The library considers only strings that occur within two distinct words, which passes
        # over many common words. So it is also shown each of BPE's tokens within a second word.
        passages = list(passages)
        merged = _trained(passages, vocab_size, "bpe")
        passages += [merged.decode([token]) + "x" for token in range(merged.get_vocab_size())]
    backend = _trained(passages, vocab_size, algorithm)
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


def _trained(
    passages: Iterable[str], vocab_size: int, algorithm: Algorithm
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE() if algorithm == "bpe" else models.Unigram())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = (trainers.BpeTrainer if algorithm == "bpe" else trainers.UnigramTrainer)(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(passages, trainer)
    return backend

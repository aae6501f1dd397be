"""The ways of splitting text into words that we know, by the names that llama.cpp gives them."""

from typing import Any

# The split of the Qwen models, whose shape we train: other runtimes accept only splits they know.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# In each of these, a space that follows anything but white space begins a new word.
_BY_STEPS = {
    ("bytes by words",): "gpt-2",
    ("digits", "bytes by words"): "smollm",
    (SPLIT, "bytes"): "qwen2",
    (SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "bytes"): "llama-bpe",
}


def split_name(described: dict[str, Any]) -> str | None:
    """`described` is the contents of a tokenizer.json."""
    # Qwen's own tokenizers normalise to NFC, which most text already is.
    if (described.get("normalizer") or {"type": "NFC"})["type"] != "NFC":
        return None
    splitter = described.get("pre_tokenizer") or {}
    return _BY_STEPS.get(tuple(map(_step, splitter.get("pretokenizers", [splitter]))))


def _step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes by words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return "unknown"

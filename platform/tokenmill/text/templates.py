"""The chat template that a base model is given, and the token that ends a turn in any."""

from tokenmill.text.chat import ChatRenderer
from tokenmill.text.messages import Message
from tokenmill.text.tokenizer import Tokenizer

# Turns end with the model's own end token. A new one would mean nothing to it, and LoRA could
# not teach it one. A message cannot hold that token, so it cannot pose as another turn.
_TEMPLATE = (
    "{{ OPENING }}{% for message in messages %}"
    "{{ '<|' + message['role'] + '|>\\n' + message['content'] + ENDING + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)


def with_chat_template(tokenizer: Tokenizer) -> Tokenizer:
    if tokenizer.chat_template is not None:
        return tokenizer
    opening, ending = (
        tokenizer.decode(ids, keep_special=True) for ids in (tokenizer.bos_ids, [tokenizer.eos_id])
    )
    template = _TEMPLATE.replace("OPENING", repr(opening)).replace("ENDING", repr(ending))
    return Tokenizer(tokenizer.files | {"chat_template.jinja": template.encode()})


def turn_ending(tokenizer: Tokenizer) -> int | None:
    """The special token that an assistant learns to end with."""
    probe = [Message("user", "Ready?"), Message("assistant", "Yes")]
    ids, learned = ChatRenderer(tokenizer).encode(probe, prompt_reply=False)
    last = [token for token, is_learned in zip(ids, learned, strict=True) if is_learned][-1:]
    return last[0] if last and last[0] in tokenizer.special_tokens else None

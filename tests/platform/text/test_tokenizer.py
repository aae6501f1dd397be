import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import GPT2, SMOL, sentences
from tokenmill.checkpoint.folder import find_model
from tokenmill.errors import UserError
from tokenmill.text.bpe import SPECIAL_TOKENS, train_bpe
from tokenmill.text.stream import TextStream
from tokenmill.text.tokenizer import Tokenizer

texts = st.lists(st.text() | st.sampled_from([*SPECIAL_TOKENS, "e\u0301", "\r\n", " the"])).map(
    "".join
)


@given(texts)
def test_any_document_round_trips_and_special_strings_stay_text(tokenizer, text):
    *ids, end = tokenizer.encode_documents([text])[0].tolist()
    assert end == tokenizer.eos_id
    assert not tokenizer.special_tokens.keys() & set(ids)
    assert tokenizer.decode(ids) == text


def test_training_is_repeatable_and_reserves_the_chat_tokens(tokenizer):
    assert train_bpe(sentences(200), 340).fingerprint == tokenizer.fingerprint
    assert tokenizer.vocab_size == 340
    assert tokenizer.special_tokens == dict(enumerate(SPECIAL_TOKENS))
    with pytest.raises(UserError, match="vocabulary size"):
        train_bpe(["text"], 100)


@pytest.mark.parametrize("name", [None, SMOL, GPT2])
def test_cutting_a_long_document_changes_no_token(tokenizer, name):
    if name:
        tokenizer = Tokenizer.load(find_model(name, weights=False))
    text = "".join(f"{line}\n\n  {i};\n" for i, line in enumerate(sentences(3000)))
    assert len(list(tokenizer._passages(text))) > 3
    assert tokenizer.encode_documents([text])[0][:-1].tolist() == tokenizer.encode_literal(text).ids


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_hub_prompts_equal_transformers(name):
    text = "Émile's 3 cats\n\tsat <|endoftext|> 在这里 🙂"
    ours = Tokenizer.load(find_model(name, weights=False))
    assert (
        ours.encode_prompt(text) == transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    )


def streamed(tokenizer, ids, stop=()):
    stream, pieces = TextStream(tokenizer, tokenizer.encode_prompt("At"), stop), []
    for index, token in enumerate(ids, start=1):
        pieces.append(stream.add([token], "length" if index == len(ids) else None))
    return pieces, stream


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_streamed_text_never_holds_half_a_character(tokenizer, text):
    pieces, _ = streamed(tokenizer, tokenizer.encode_literal(text).ids)
    assert "".join(pieces) == text


@given(
    st.text("ab 河", max_size=30), st.lists(st.text("ab 河", min_size=1, max_size=4), max_size=1)
)
def test_a_stop_string_never_leaks(tokenizer, text, stop):
    pieces, stream = streamed(tokenizer, tokenizer.encode_literal(text).ids, stop)
    stopped = bool(stop) and stop[0] in text
    assert "".join(pieces) == (text.partition(stop[0])[0] if stopped else text)
    assert (stream.finish_reason == "stop") == stopped

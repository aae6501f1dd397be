import json

import pytest
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import GPT2, SMOL, sentences, with_backend
from tokenmill.checkpoint.folder import find_model
from tokenmill.errors import UserError
from tokenmill.storage import Location
from tokenmill.text import bulk, word_table
from tokenmill.text.bulk import BulkEncoder
from tokenmill.text.chat import ChatRenderer
from tokenmill.text.chat_tokens import encode_chat, encode_chats
from tokenmill.text.messages import Message
from tokenmill.text.stream import TextStream
from tokenmill.text.templates import with_chat_template
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tokenizer_training import SPECIAL_TOKENS, train_tokenizer

texts = st.lists(st.text() | st.sampled_from([*SPECIAL_TOKENS, "e\u0301", "\r\n", " the"])).map(
    "".join
)


@pytest.fixture(scope="module")
def unigram():
    return train_tokenizer(sentences(200), 300, "unigram")


@given(texts)
def test_any_document_round_trips_and_special_strings_stay_text(tokenizer, unigram, text):
    for each in (tokenizer, unigram):
        ids = BulkEncoder(each).encode([text])[0].tolist()
        assert not each.special_tokens.keys() & set(ids)
        assert each.decode(ids) == text


def test_a_unigram_tokenizer_learns_words_and_loads_in_transformers(unigram, tmp_path):
    unigram.save(Location.of(tmp_path))
    text = "At 3 the otter swims 在 the river.<|im_end|>"
    assert json.loads(unigram.files["tokenizer.json"])["model"]["type"] == "Unigram"
    assert unigram.special_tokens == dict(enumerate(SPECIAL_TOKENS))
    assert len(unigram.encode_prompt(" the otter")) < 5
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert unigram.encode_prompt(text) == stock(text).input_ids


def test_training_is_repeatable_and_reserves_the_chat_tokens(tokenizer):
    assert train_tokenizer(sentences(200), 340).fingerprint == tokenizer.fingerprint
    assert tokenizer.vocab_size == 340
    assert tokenizer.special_tokens == dict(enumerate(SPECIAL_TOKENS))
    with pytest.raises(UserError, match="vocabulary size"):
        train_tokenizer(["text"], 100)


CHANGES = {
    "composed": lambda backend: setattr(backend, "normalizer", tokenizers.normalizers.NFC()),
    "added": lambda backend: backend.add_tokens(["é河", "a1"]),
    # These cannot go word by word.
    "prefixed": lambda backend: setattr(backend, "normalizer", tokenizers.normalizers.Prepend("a")),
    "spaced": lambda backend: backend.add_tokens(["a the"]),
}


@pytest.fixture(scope="module", params=["ours", "unigram", *CHANGES, SMOL, GPT2])
def encoders(request, tokenizer, unigram):
    """The library's tokenizer, and a BulkEncoder whose small table fills as examples pass."""
    own = {"ours": tokenizer, "unigram": unigram}
    if request.param in CHANGES:
        chosen = with_backend(tokenizer, CHANGES[request.param])
    else:
        chosen = own.get(request.param) or Tokenizer.load(find_model(request.param, weights=False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bulk, "FIRST_CHARACTERS", 0)
        for name, size in {"MAX_WORDS": 512, "_CHUNK_WORDS": 200, "MAX_LETTERS": 9000}.items():
            patch.setattr(word_table, name, size)
        encoder = BulkEncoder(chosen)
        assert encoder.splits_known != (request.param in ("prefixed", "spaced"))
        yield chosen, encoder


PARTS = [*" \n\t\r\x04\x1c\x85\xa0\u2003\u3000a1.'é河🙂\u0301", "  ", " the", "'s", "<|endoftext|>"]


@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=200).map("".join), max_size=8))
@example(["a e\u0301 \u0344a b \u0958 \u212a c"])
@example(["a\xa0  b\u3000  c\u2003 \n", "", "a the"])
@example(["".join(f"{line}\n\n  {i};\n" for i, line in enumerate(sentences(900)))])
@example(["".join(f"河{i}\n\n" for i in range(12_000))])
def test_bulk_encoding_gives_the_librarys_ids(encoders, texts):
    tokenizer, encoder = encoders
    expected = [tokenizer.encode_literal(text).ids for text in texts]
    ids, lengths = encoder.encode(texts)
    assert ids.tolist() == [token for row in expected for token in row]
    assert lengths.tolist() == list(map(len, expected))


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


SAID = st.lists(st.sampled_from([*PARTS, "<|im_end|>", "<think>"]), max_size=12).map("".join)


@given(st.lists(st.lists(SAID, min_size=1, max_size=4), max_size=4))
def test_chats_in_bulk_get_the_ids_and_masks_that_they_get_alone(encoders, contents):
    tokenizer, encoder = encoders
    renderer, roles = ChatRenderer(with_chat_template(tokenizer)), ["user", "assistant"] * 2
    chats = [renderer.write(list(map(Message, roles, own)), False) for own in contents]
    assert list(encode_chats(encoder, chats)) == [encode_chat(tokenizer, chat) for chat in chats]

"""Log-probabilities, penalties and biases, through the stock client and against transformers."""

import collections

import pytest
import torch

GREEDY = {"model": "m", "temperature": 0, "max_tokens": 24}
PROMPT = list(range(10, 80))


@torch.no_grad()
def logprobs_of(stock, tokens):
    return stock(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_also_with_a_warm_cache(service, stock, model, max_tokens):
    prompts = [PROMPT, [0, 5, 0, 6], [7]]  # 0 is the end token
    for _ in ("cold", "warm"):
        settings = GREEDY | {"max_tokens": max_tokens, "echo": True, "logprobs": 2}
        reply = service.client.completions.create(prompt=prompts, **settings)
        assert reply.usage.completion_tokens == 3 * max_tokens
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            expected, ours = logprobs_of(stock, prompt), choice.logprobs
            own = [
                *expected[range(len(prompt) - 1), prompt[1:]],
                *[expected[-1].max()] * max_tokens,
            ]
            assert ours.token_logprobs[0] is ours.top_logprobs[0] is None
            assert ours.token_logprobs[1:] == pytest.approx(list(map(float, own)), abs=1e-4)
            for best, row in zip(ours.top_logprobs[1:], expected, strict=False):
                assert sorted(best.values())[-2:] == pytest.approx(row.sort()[0][-2:], abs=1e-4)
            assert choice.text.startswith(model.tokenizer.decode(prompt, keep_special=True))


def test_tokens_offsets_and_bytes_spell_the_text(service):
    text = "At 你好 the 🙂 otter"
    echo = service.client.completions.create(
        model="m", prompt=text, max_tokens=0, echo=True, logprobs=0
    )
    tokens, offsets = echo.choices[0].logprobs.tokens, echo.choices[0].logprobs.text_offset
    assert "bytes:\\xe4" in tokens
    assert all(
        text.startswith(t, at) for t, at in zip(tokens, offsets, strict=True) if "\\" not in t
    )

    settings = {
        "messages": [{"role": "user", "content": "Hi"}],
        "logprobs": True,
        "top_logprobs": 3,
    }
    settings |= GREEDY | {"extra_body": {"structured_outputs": {"regex": "[一-龥🙂]{5}"}}}
    whole = service.client.chat.completions.create(**settings).choices[0]
    *entries, end = whole.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == whole.message.content
    assert (end.token, len(end.top_logprobs)) == ("<|endoftext|>", 3)
    chunks = [c.choices[0] for c in service.client.chat.completions.create(**settings, stream=True)]
    assert [entry for chunk in chunks for entry in chunk.logprobs.content] == whole.logprobs.content
    assert "".join(chunk.delta.content for chunk in chunks) == whole.message.content
    assert not any("\ufffd" in chunk.delta.content for chunk in chunks)


@pytest.mark.parametrize("overlaps", [False, True])
def test_penalties_and_biases_follow_openais_formula(service, stock, model, overlaps):
    tokens, counts, raw = list(PROMPT), collections.Counter(), []
    for _ in range(24):
        logprobs = logprobs_of(stock, tokens)[-1]
        shifted = logprobs.clone()
        shifted[0] -= 100
        shifted[50] += 4
        for token, count in counts.items():
            shifted[token] -= 0.5 + 0.25 * count
        tokens.append(int(shifted.argmax()))
        counts[tokens[-1]] += 1
        raw.append(float(logprobs[tokens[-1]]))
    assert 1 < counts[50] < 20

    if overlaps:
        service.engine.overlaps, service.engine.speculation = True, None
    steering = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": {0: -100, 50: 4}}
    reply = service.client.completions.create(prompt=PROMPT, logprobs=0, **GREEDY, **steering)
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(raw, abs=1e-4)


def test_repetition_penalty_is_that_of_transformers(service, stock, model):
    def theirs(penalty):
        settings = {"do_sample": False, "max_new_tokens": 24, "repetition_penalty": penalty}
        return model.tokenizer.decode(
            stock.generate(torch.tensor([[5, 6]]), **settings)[0, 2:].tolist()
        )

    reply = service.client.completions.create(
        prompt=[5, 6], **GREEDY, extra_body={"repetition_penalty": 1.7}
    )
    assert reply.choices[0].text == theirs(1.7) != theirs(1.0)

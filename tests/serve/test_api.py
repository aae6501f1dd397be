"""The API front over a real engine and a real socket, without Ray, through the stock client."""

import http.client
import json
import socket
from types import SimpleNamespace

import openai
import pytest
from typer.testing import CliRunner

from tests.helpers import save_stock, stock_model, wait_until
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.engine.loading import load_engine
from tokenmill.engine.request import SamplingParams
from tokenmill_jobs import cli
from tokenmill_serve.api import create_app
from tokenmill_serve.engine_thread import EngineThread
from tokenmill_serve.listener import listening
from tokenmill_serve.settings import key_digest

KEY, CONTEXT = "secret", 100_000
HELLO = [{"role": "user", "content": "Hello 你好"}]
SEEDED = {"model": "m", "max_tokens": 60, "seed": 1, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    stock = stock_model("qwen3", max_position_embeddings=CONTEXT)
    return ModelFolder.open(save_stock(stock, tokenizer, tmp_path_factory.mktemp("model")))


@pytest.fixture
def service(model):
    engine, listener = load_engine(model), socket.create_server(("127.0.0.1", 0))
    app = create_app(model, "m", EngineThread(engine, model.tokenizer), key_digest(KEY))
    port = listener.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)

    def send(method, path, body=None, key=KEY):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
        connection.request(method, path, body, {"Authorization": f"Bearer {key}"})
        return connection

    with listening(app, listener), client:
        yield SimpleNamespace(client=client, engine=engine, send=send, port=port)


def test_a_completion_is_the_engines_streamed_or_not(service, model):
    prompt = model.tokenizer.encode_prompt("At 3")
    params = SamplingParams(max_tokens=60, seed=1, ignore_eos=True)
    expected = model.tokenizer.decode(load_engine(model).generate([prompt], params)[0])
    whole = service.client.completions.create(prompt="At 3", **SEEDED)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 60)

    usage = {"include_usage": True}
    *chunks, last = service.client.completions.create(
        prompt=prompt, stream=True, stream_options=usage, **SEEDED
    )
    assert len(chunks) > 1
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert (last.choices, last.usage) == ([], whole.usage)


def test_chat_streamed_or_not(service):
    whole = service.client.chat.completions.create(messages=HELLO, **SEEDED).choices[0].message
    parts = [{"role": "user", "content": [{"type": "text", "text": HELLO[0]["content"]}]}]
    with service.client.chat.completions.stream(messages=parts, **SEEDED) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    assert (streamed.role, streamed.content) == ("assistant", whole.content)
    # A reply goes back as the client gave it.
    reply = service.client.chat.completions.create(
        messages=[*HELLO, whole, *HELLO], max_completion_tokens=2, **SEEDED
    )
    assert reply.usage.completion_tokens == 2


def test_the_end_token_and_stop_strings_end_an_answer(service):
    create = service.client.completions.create
    ended = create(prompt="At", **SEEDED | {"max_tokens": 20_000, "extra_body": {}})
    assert ended.choices[0].finish_reason == "stop"
    count = ended.usage.completion_tokens
    ignored = create(prompt="At", **SEEDED | {"max_tokens": count + 5})
    assert ignored.usage.completion_tokens == count + 5

    text = create(prompt="At", **SEEDED).choices[0].text
    stopped = create(prompt="At", stop=text[20:26], **SEEDED).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[:20], "stop")


def test_choices_differ_repeat_and_stop_apart(service):
    def texts(**settings):
        reply = service.client.completions.create(prompt="At", n=3, **SEEDED | settings)
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        return [choice.text for choice in reply.choices]

    first, second, third = texts()
    assert len({first, second, third}) == 3
    stop = second[20:26]
    assert texts(stop=stop) == [first, second[:20], third]
    streamed = ["", "", ""]
    for chunk in service.client.completions.create(prompt="At", n=3, stream=True, **SEEDED):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [first, second, third]


def test_usage_counts_cached_tokens_within_a_salt(service):
    def cached(salt):
        settings = SEEDED | {"max_tokens": 1, "extra_body": {"cache_salt": salt}}
        usage = service.client.completions.create(prompt=list(range(100)), **settings).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("", "", "mine", "mine")] == [0, 96, 0, 96]


@pytest.mark.parametrize("route", [[], ["--chat"]])
def test_bench_counts_what_the_server_did(service, route, monkeypatch):
    monkeypatch.setattr("tokenmill_jobs.console.show_logs", lambda: None)
    sizes = ["--concurrency=2", "--requests=3", "--max-tokens=7", "--prompt-words=3:9"]
    command = [
        "bench",
        f"http://127.0.0.1:{service.port}",
        "--ignore-eos",
        "--json",
        *sizes,
        *route,
    ]
    result = json.loads(CliRunner().invoke(cli.app, [*command, "--api-key", KEY]).stdout)
    assert (result["requests"], result["output_tokens"]) == (3, 21)
    assert 0 < result["first_token_ms"]["p50"] <= result["first_token_ms"]["p99"]
    assert "answered 401" in str(CliRunner().invoke(cli.app, command).exception)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"n": 129}, "n: Input should be less"),
        ({"logprobs": 0}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": CONTEXT}, f"limit is {CONTEXT}"),
        ({"prompt": [99_999]}, "token ids"),
        ({"prompt": [-1]}, "token ids"),
        ({"prompt": "a" * 4_000_000}, "far over the limit"),
        ({"prompt": "\ud800"}, "Invalid JSON"),
    ],
)
def test_mistakes_get_a_400_that_names_them(service, body, named, stream):
    request = json.dumps({"prompt": "At", "stream": stream} | body)
    response = service.send("POST", "/v1/completions", request).getresponse()
    assert response.status == 400
    assert named in json.load(response)["error"]["message"]


def test_keys_health_and_models(service):
    assert [entry.id for entry in service.client.models.list()] == ["m"]
    assert service.send("GET", "/health", key="").getresponse().status == 200
    for method, path in [("GET", "models"), ("POST", "completions"), ("POST", "chat/completions")]:
        assert service.send(method, f"/v1/{path}", key="wrong").getresponse().status == 401
    assert (
        service.send("POST", "/v1/completions", b" " * ((8 << 20) + 1)).getresponse().status == 413
    )


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_the_cache(service, stream):
    scheduler, blocks = service.engine.scheduler, service.engine.scheduler.pool.size
    body = {"prompt": "At", "max_tokens": CONTEXT - 9, "ignore_eos": True, "stream": stream}
    connection = service.send("POST", "/v1/completions", json.dumps(body))
    request = wait_until(lambda: scheduler.running[:])[0]
    connection.close()
    wait_until(lambda: scheduler.pool.free == blocks)
    assert request.finish_reason is None


def test_a_failed_engine_is_reported_not_waited_for(service):
    stream = service.client.completions.create(
        prompt="At", stream=True, **SEEDED | {"max_tokens": 90_000}
    )
    service.engine.step = lambda: 1 / 0
    with pytest.raises(openai.APIError, match="engine failed"):
        list(stream)
    with pytest.raises(openai.InternalServerError):
        service.client.completions.create(prompt="At", **SEEDED)
    assert service.send("GET", "/health").getresponse().status == 503

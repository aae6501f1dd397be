"""The API front over a real engine and a real socket, without Ray, through the stock client."""

import json
import threading

import openai
import pytest
import transformers
from typer.testing import CliRunner

from tests.helpers import wait_until
from tests.serve.service import CONTEXT, KEY, running
from tokenmill.engine.loading import load_engine
from tokenmill.engine.request import SamplingParams
from tokenmill_jobs import cli

LINKS = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(3000)}
CHAIN = {"$ref": "#/$defs/0", "$defs": LINKS | {"3000": {"type": "null"}}}
HELLO = [{"role": "user", "content": "Hello 你好"}]
SEEDED = {"model": "m", "max_tokens": 60, "seed": 1, "extra_body": {"ignore_eos": True}}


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

    special = create(prompt="At", stop="<|im_start|>", logit_bias={1: 100}, **SEEDED)
    assert (special.usage.completion_tokens, special.choices[0].finish_reason) == (1, "stop")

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
        ({"logprobs": 21}, "logprobs"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"suffix": "x"}, "suffix is not supported"),
        ({"logit_bias": {"340": 1}}, "logit_bias needs token ids"),
        ({"prompt": ["a"] * 9, "n": 128}, "1024 choices"),
        ({"prompt": ["a", []]}, "token ids"),
        ({"prompt": [-1], "echo": True, "logprobs": 1}, "token ids"),
        ({"structured_outputs": {"json": CHAIN}}, "too deep or too large"),
        ({"structured_outputs": {"regex": "a?" * 20_000}}, "at most 8192"),
        (
            {"structured_outputs": {"json": {"items": {"pattern": "a?" * 20_000}}}},
            "8192 characters",
        ),
        ({"structured_outputs": {"json": {"maximum": float("inf")}}}, "finite"),
        ({"prompt": [5] * 2000, "n": 99, "echo": True, "logprobs": 20}, "log-probabilities"),
        (dict.fromkeys(map(str, range(5000)), 1), "5,000 mistakes"),
        ({"structured_outputs": {"regex": "(a"}}, "cannot be followed"),
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"structured_outputs": {"json": {"title": "x" * 300_000}}}, "over the limit of 256 KiB"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "only one"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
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
    assert service.send("GET", "/v1/models", key="second").getresponse().status == 200
    assert service.client.models.retrieve("m").id == "m"
    routes = json.load(service.send("GET", "/openapi.json").getresponse())["paths"]
    assert len(routes) == 9
    for path in routes.keys() - {"/health"}:
        (method,) = routes[path]
        assert service.send(method.upper(), path, key="wrong").getresponse().status == 401
    assert (
        service.send("POST", "/v1/completions", b" " * ((8 << 20) + 1)).getresponse().status == 413
    )


def test_fifty_hang_ups_leave_no_block_held(model):
    """Two run at a time, so others hang up while queued. Long prompts hang up in prefill."""
    with running(model, max_sequences=2, step_tokens=16) as service:
        scheduler, requests, phases = service.engine.scheduler, [], set()
        for number in range(10):
            prompt = [number + 1] * (50_000 if number % 2 else 2)
            body = {"prompt": prompt, "max_tokens": 40_000, "ignore_eos": True}
            connections = [
                service.send("POST", "/v1/completions", json.dumps(body | {"stream": n % 2 == 0}))
                for n in range(number, number + 5)
            ]
            wait_until(lambda: len(scheduler.running) + len(scheduler.waiting) == 5)
            wait_until(lambda: scheduler.running and scheduler.running[0].computed > 2)
            requests += (own := [*scheduler.running, *scheduler.waiting])
            phases |= {(r.computed > 0) + (r.computed > len(prompt)) for r in own}
            for connection in connections:
                connection.close()
            wait_until(lambda: scheduler.idle)
        wait_until(lambda: scheduler.pool.free == scheduler.pool.size)
    assert phases == {0, 1, 2}
    assert [request.finish_reason for request in requests] == [None] * 50


def test_overload_gets_a_429_until_there_is_room(model):
    with running(model, {"max_requests": 3}) as service:
        create = service.client.completions.create
        with create(prompt="At", n=2, stream=True, **SEEDED | {"max_tokens": 90_000}):
            with pytest.raises(openai.RateLimitError) as refusal:
                create(prompt=["a", "b"], **SEEDED)
            assert refusal.value.response.headers["retry-after"] == "1"
            assert create(prompt="a", **SEEDED).choices
        wait_until(lambda: service.engine.scheduler.idle)
        assert len(create(prompt=["a", "b"], **SEEDED).choices) == 2


def test_every_reply_has_a_request_id(service):
    reply = service.client.completions.create(prompt="At", **SEEDED)
    with pytest.raises(openai.BadRequestError) as refusal:
        service.client.completions.create(
            prompt=[], model="m", extra_headers={"X-Request-Id": "a1"}
        )
    assert (reply._request_id[:4], refusal.value.request_id) == ("req_", "a1")


def test_tokenize_and_detokenize(service, model):
    def post(route, **body):
        return json.load(service.send("POST", route, json.dumps(body)).getresponse())

    stock = transformers.AutoTokenizer.from_pretrained(model.source)
    expected = stock.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert post("/tokenize", messages=HELLO)["tokens"] == expected
    text = "<|im_start|>你好 🙂"
    assert post("/detokenize", tokens=post("/tokenize", prompt=text)["tokens"]) == {"prompt": text}
    assert "token ids" in post("/detokenize", tokens=[2**70])["error"]["message"]


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_broken_engine_is_reported_not_waited_for(service, fault, monkeypatch):
    stream = service.client.completions.create(
        prompt="At", stream=True, **SEEDED | {"max_tokens": 90_000}
    )
    monkeypatch.setattr("tokenmill_serve.engine_thread.STUCK_SECONDS", 0.2)
    service.engine.step = (lambda: 1 / 0) if fault == "fails" else threading.Event().wait
    with pytest.raises(openai.APIError, match="engine failed"):
        list(stream)
    with pytest.raises(openai.InternalServerError):
        service.client.completions.create(prompt="At", **SEEDED)
    with pytest.raises(RuntimeError, match="engine has failed"):
        service.replica.check_health()
    wait_until(lambda: service.send("GET", "/health").getresponse().status == 503)
    assert service.metrics()["errors_total", "500"] == 1


def test_metrics_count_what_was_asked(service):
    for stream in (False, True):
        reply = service.client.completions.create(prompt=list(range(70)), stream=stream, **SEEDED)
        list(reply)
    service.send("POST", "/v1/completions", "{").getresponse()
    expected = {
        ("requests_total",): 2,
        ("tokens_total", "prompt"): 140,
        ("tokens_total", "cached"): 64,
        ("tokens_total", "generated"): 120,
        ("errors_total", "400"): 1,
        ("time_to_first_token_seconds_count",): 2,
        ("inter_token_seconds_count",): 2,
        ("replicas",): 1,
        ("preemptions_total", "only"): 0,
    }
    assert expected.items() <= service.metrics().items()
    with service.client.completions.create(
        prompt="At", stream=True, **SEEDED | {"max_tokens": 90_000}
    ):
        wait_until(lambda: service.metrics()["running_requests", "only"] == 1)
        assert service.metrics()["kv_cache_usage_ratio", "only"] > 0

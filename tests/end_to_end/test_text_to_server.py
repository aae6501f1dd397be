"""The real command, Ray, DeepSpeed and server, judged by transformers and the openai client."""

import collections
import ipaddress
import json
import math
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
import transformers

from tests.helpers import SMOL, load_decoder, load_stock, read_metrics, sentences, worst_greedy_gap
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.machine import free_port
from tokenmill.training.attention import document_attention

SMALL = [
    *("tokenizer.vocab_size=340", "model.size=1", "data.validation_fraction=0.05"),
    *("train.steps=60", "train.sequence_length=64", "train.batch_size=8"),
]


@pytest.fixture
def books(tmp_path):
    (tmp_path / "books").mkdir()
    for seed, encoding in enumerate(["utf-8-sig", "latin-1"]):
        text = "Café\n" + "\n".join(sentences(600, seed))
        (tmp_path / f"books/{seed}.txt").write_text(text, encoding, newline="\r\n")
    return tmp_path / "books"


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_a_recipe_ends_in_a_server_and_a_stock_checkpoint(tokenmill, books, tmp_path):
    run, port = tmp_path / "run", free_port()
    recipe = ["run", "configs/tiny-moe.yaml", f"data.inputs={books}", f"run.dir={run}", *SMALL]
    proxied = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}  # must go unused
    serve = ["--serve", "--port", port, "--api-key", "k", "--json"]
    server = tokenmill(*recipe, *serve, environment=proxied)
    with server.client(port, "k") as client:
        chunks = client.completions.create(
            model="run", prompt="At 3 the otter", temperature=0, max_tokens=12, stream=True
        )
        served = "".join(chunk.choices[0].text for chunk in chunks)
    listening = [
        connection.laddr.ip
        for process in server.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) > 3
    assert all(map(is_loopback, listening))
    checkpoint = json.loads(server.finish(send=signal.SIGINT).stdout)["checkpoint"]
    assert served.startswith(" swims in the river.")

    stock, model = load_stock(checkpoint), ModelFolder.open(str(run))
    text = (books / "0.txt").read_text("utf-8-sig") + " e\u0301 日本語 12345"
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint)(text).input_ids
    assert ids == model.tokenizer.encode_prompt(text)
    tokens, positions = torch.tensor(ids[:64]), torch.arange(64)
    decoder = load_decoder(model, ReferenceKernels())
    hidden = decoder(
        tokens, positions, document_attention(positions[None], torch.float32, False)
    ).hidden
    torch.testing.assert_close(
        decoder.logits(hidden), stock(tokens[None]).logits[0], atol=1e-4, rtol=0
    )

    shares = [count / len(ids) for count in collections.Counter(ids).values()]
    rows = read_metrics(run)
    assert rows[-1]["validation_loss"] < 0.5 * -sum(share * math.log(share) for share in shares)
    assert [row["step"] for row in rows] == list(range(1, 61))
    (recorded,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"validation_loss" in recorded.read_bytes()

    generated = tokenmill(
        "generate", run, "At 3 the otter", "--temperature=0", "--max-tokens=12", "--json"
    )
    assert json.loads(generated.finish().stdout)["text"] == served
    again = tokenmill(*recipe).finish()
    assert "Tokenizing" not in again.stderr
    assert "Training" not in again.stderr
    assert read_metrics(run) == rows
    assert "new run.dir" in tokenmill(*recipe, "tokenizer.vocab_size=300").finish(status=2).stderr
    assert "Training" not in tokenmill(*recipe).finish().stderr


@pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["strace", "unshare", "ip"])),
    reason="needs root, strace and iproute2",
)
def test_the_demo_addresses_nothing_but_loopback(tokenmill, tmp_path):
    """In a network namespace of its own, so that even a failure sends nothing."""
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    traced = ["strace", "-f", "--seccomp-bpf", "-s0", "-e", calls, "-o", tmp_path / "calls"]
    quick = [setting for setting in SMALL if "sequence_length" not in setting] + ["train.steps=3"]
    demo = tokenmill("demo", *quick, wrapper=isolated + traced).finish()
    assert "class Queue:" in demo.stdout
    assert "tokenmill serve runs/demo" in demo.stdout
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text())
    assert len(addresses) > 50
    assert {address for address in addresses if not is_loopback(address)} == set()


def test_a_bad_row_stops_ray_and_names_the_line(tokenmill, shards, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "fine"}\n{"txt": "typo"}\n')
    arguments = (
        tmp_path / "rows.jsonl",
        "--tokenizer",
        shards / "tokenizer",
        "--out",
        tmp_path / "out",
    )
    assert (
        "rows.jsonl, line 2"
        in tokenmill("data", "build", *arguments, "--workers=2").finish(status=2).stderr
    )


def test_a_hub_model_gives_stock_greedy_text_in_a_starved_server(tokenmill):
    port, stock = free_port(), load_stock(SMOL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    server = tokenmill("serve", SMOL, "--port", port, "--kv-tokens=384", "--step-tokens=24")
    questions = [f"{text} Write a long story about this." for text in sentences(16)]

    def ask(question):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(
            model=SMOL, messages=messages, temperature=0, max_tokens=40
        )

    with server.client(port) as client, ThreadPoolExecutor(16) as pool:
        alone, replies = ask(questions[0]), list(pool.map(ask, questions))
        for stream in (False, True):  # which travel by different routes
            with pytest.raises(openai.BadRequestError, match="the limit is 384"):
                client.completions.create(model=SMOL, prompt="word " * 400, stream=stream)
        open_stream = client.completions.create(
            model=SMOL, prompt="Hi", max_tokens=200, stream=True, extra_body={"ignore_eos": True}
        )
        server.finish(send=signal.SIGTERM)
        assert list(open_stream)[-1].choices[0].finish_reason == "length"

    assert alone.choices == replies[0].choices
    for question, reply in zip(questions, replies, strict=True):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert reply.usage.prompt_tokens == len(prompt)
        answer = tokenizer(reply.choices[0].message.content).input_ids
        assert worst_greedy_gap(stock, prompt, answer) < 1e-3

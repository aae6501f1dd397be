"""Users who keep asking one question, and models that each answer it in their own way."""

import contextlib
import itertools
import threading

import openai
import torch

import tokenmill
from tests.helpers import save_stock, stock_model
from tokenmill.checkpoint.folder import ModelFolder
from tokenmill_serve.board import Version

# Long enough to be cached, so that another version's blocks would change the answer.
PROMPT, SAMPLING = list(range(10, 110)), {"max_tokens": 150, "seed": 1}


def save_variant(folder, tokenizer, number):
    stock = stock_model("qwen3", max_position_embeddings=256)
    with torch.no_grad():
        for layer in stock.model.layers:
            layer.self_attn.v_proj.weight.mul_(number + 1)
    return save_stock(stock, tokenizer, folder)


def answer_of(folder):
    """(version, text)."""
    (completion,) = tokenmill.load(folder, device="cpu").generate(
        [PROMPT], ignore_eos=True, **SAMPLING
    )
    return Version.of(ModelFolder.open(folder)).name, completion.text


def ask(client, stream=False):
    settings = {"model": "m", "prompt": PROMPT, "extra_body": {"ignore_eos": True}, **SAMPLING}
    reply = client.completions.create(stream=stream, **settings)
    chunks = list(reply) if stream else [reply]
    (version,) = {chunk.system_fingerprint for chunk in chunks}
    return version, "".join(chunk.choices[0].text for chunk in chunks)


@contextlib.contextmanager
def users(client, count):
    """Yields a list that grows by each answer, or by (streamed, error)."""
    results, stop = [], threading.Event()

    def user():
        for stream in itertools.takewhile(
            lambda _: not stop.is_set(), itertools.cycle([True, False])
        ):
            try:
                results.append(ask(client, stream))
            except openai.APIError as error:
                results.append((stream, error))

    threads = [threading.Thread(target=user) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield results
    finally:
        stop.set()
        for thread in threads:
            thread.join()

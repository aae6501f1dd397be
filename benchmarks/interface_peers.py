"""What each command and call is set beside. `python interface_peers.py NAME ARGUMENT...` runs one.

Each imports only what it uses, because the whole process is timed. One that prints a line has that
taken as its own figure.
"""

import json
import sys
import time


def _model(name):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def imports(*names):
    for name in names:
        __import__(name)


def tokenizer(*files):
    import tokenizers

    tokenizers.ByteLevelBPETokenizer().train(list(files), 8192, show_progress=False)


def encode_text(name, file):
    import transformers

    with open(file) as lines:
        transformers.AutoTokenizer.from_pretrained(name)(list(lines))


def encode_chats(name, file):
    import transformers

    turns = {"user": "question", "assistant": "answer"}
    with open(file) as lines:
        rows = list(map(json.loads, lines))
    chats = [[{"role": role, "content": row[key]} for role, key in turns.items()] for row in rows]
    transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(chats)


def generate(name):
    model, tokenizer = _model(name)
    model.generate(**tokenizer("It", return_tensors="pt"), max_new_tokens=32, do_sample=False)


def merge(name, adapter, out):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(name)
    peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)


def answer(name, file, *others):
    """Sixteen greedy replies of 32 tokens from each model, in one batch."""
    with open(file) as lines:
        chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    for model, tokenizer in map(_model, (name, *others)):
        tokenizer.padding_side = "left"
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        model.generate(**tokenizer.apply_chat_template(chats, **options), max_new_tokens=32)


def api(name, file):
    """As `interfaces.API`."""
    began = time.perf_counter()
    import torch

    model, tokenizer = _model(name)
    ends = [time.perf_counter()]
    with open(file) as text:
        ids = torch.tensor(tokenizer(text.read(60_000)).input_ids)
    full = {"do_sample": False, "max_new_tokens": 32, "min_new_tokens": 32}
    for call in (
        lambda: model.generate(ids[None, :32], **full),
        lambda: model.generate(ids[32 : 32 + 64 * 32].view(64, 32), **full),
        lambda: model(ids[None, -8000:], use_cache=False).logits.log_softmax(-1),
    ):
        with torch.no_grad():
            call()
        ends.append(time.perf_counter())
    print(json.dumps([b - a for a, b in zip([began, *ends], ends, strict=False)]))


def train_step(name, rows, length):
    """The seconds of the second, in a plain loop."""
    import torch

    model, batch = _model(name)[0].train(), torch.randint(4096, (int(rows), int(length)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for _ in range(2):
        began = time.perf_counter()
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(time.perf_counter() - began)


def bare_ray():
    """No library of ours but the launcher: a worker that imports DeepSpeed."""
    began = time.perf_counter()
    from tokenmill_jobs.launcher import Launcher

    with Launcher() as launcher:
        launcher.start()
        import ray

        ray.get(ray.remote(lambda: __import__("deepspeed").__version__).remote())
        print(time.perf_counter() - began)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

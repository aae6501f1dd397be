"""Small corpora, models and runs that tests in several folders share."""

import json
import random
import time

import pyarrow as pa
import tokenizers
import torch
import transformers

from tokenmill.checkpoint.load import read_parameters
from tokenmill.data.build import build_shards
from tokenmill.data.options import BuildOptions
from tokenmill.data.shards import DataManifest
from tokenmill.data.sources import find_sources
from tokenmill.model.decoder import empty_decoder
from tokenmill.storage import Location
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tokenizer_training import train_tokenizer
from tokenmill.tracking import metrics
from tokenmill.training.config import Config
from tokenmill.training.plan import plan_run

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"


def sentences(count, seed=0):
    """Text with structure to learn: each animal has its own verb and place."""
    chance = random.Random(seed)
    facts = [
        "the otter swims in the river",
        "the falcon circles above the cliff",
        "the badger digs under the hedge",
        "the heron waits beside the pond",
        "the weasel hides behind the barn",
    ]
    return [
        " ".join(f"At {chance.randrange(24)} {chance.choice(facts)}." for _ in range(length))
        for length in (chance.randint(1, 6) for _ in range(count))
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_metrics(run):
    return metrics.read_metrics(Location.of(run))


def small_tokenizer():
    return train_tokenizer(sentences(200), 340)


def with_backend(tokenizer, change):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    change(backend)
    return Tokenizer(tokenizer.files | {"tokenizer.json": backend.to_str().encode()})


def build(paths, tokenizer, out, validation_fraction=0.05, **options):
    sources = find_sources([str(path) for path in paths])
    chosen = BuildOptions(validation_fraction=validation_fraction, **options)
    return build_shards(sources, tokenizer, Location.of(out), chosen)


def stored_rows(folder, split="train"):
    """Read as any Arrow user would."""
    files = [folder / shard.file for shard in DataManifest.read(Location.of(folder)).split(split)]
    return [ids for f in files for ids in pa.ipc.open_file(f).read_all()["tokens"].to_pylist()]


def plan_for(run, data, model, **train):
    run = {"dir": str(run), "wandb": train.pop("wandb", "disabled")}
    data = {"mix": data} if isinstance(data, dict) else {"path": str(data)}
    return plan_run(Config(run=run, data=data, model=model, train=train))


def stock_model(model_type, **changes):
    """A small transformers model in which no weight is zero or one, so none can hide an error."""
    settings = {
        "vocab_size": 384,
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if model_type != "gpt2":
        settings |= {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 72}
    if model_type == "qwen3_moe":
        settings |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(1 if is_gain else 0, 0.15)
    return model


def save_stock(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save(Location.of(folder))
    return str(folder)


def load_stock(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        str(folder), dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def worst_greedy_gap(stock, prompt, continuation, vocabulary=None):
    """Teacher-forced: how far any chosen token's logit is below the best."""
    logits = stock(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1]
    logits = logits[:, :vocabulary]
    return float((logits.amax(-1) - logits[range(len(continuation)), continuation]).max())


def wait_until(condition, seconds=120):
    """The condition's first true value. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def load_decoder(model, kernels):
    """With every weight in memory, so that it suits the reference kernels too."""
    decoder = empty_decoder(model.config, kernels)
    decoder.load_state_dict(dict(read_parameters(model)), assign=True)
    return decoder.requires_grad_(False)

"""Tokenizes a folder of JSON Lines with a peer, and prints the seconds, imports aside.

It runs in the peers' own environment, so it imports nothing of ours.
"""

import json
import os
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

CORES = len(os.sched_getaffinity(0))


def bare(corpus, tokenizer, out):
    """The call alone, on text that is already in memory."""
    backend = Tokenizer.from_file(tokenizer)
    texts = [json.loads(line)["text"] for file in corpus.iterdir() for line in file.open()]
    began = time.perf_counter()
    for start in range(0, len(texts), 1000):
        backend.encode_batch_fast(texts[start : start + 1000], add_special_tokens=False)
    return time.perf_counter() - began


def datasets_map(corpus, tokenizer, out, processes=None):
    import datasets

    backend = Tokenizer.from_file(tokenizer)

    def encode(batch):
        return {"ids": [each.ids for each in backend.encode_batch_fast(batch["text"])]}

    began, files = time.perf_counter(), list(map(str, corpus.iterdir()))
    rows = datasets.Dataset.from_json(files, cache_dir=out)
    rows.map(encode, batched=True, remove_columns=["text"], num_proc=processes)
    return time.perf_counter() - began


def datasets_map_processes(corpus, tokenizer, out):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return datasets_map(corpus, tokenizer, out, CORES)


def datatrove(corpus, tokenizer, out):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    began = time.perf_counter()
    writer = DocumentTokenizer(out, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    steps = [JsonlReader(str(corpus)), writer]
    LocalPipelineExecutor(steps, CORES, CORES, logging_dir=f"{out}/logs").run()
    return time.perf_counter() - began


PEERS = {f.__name__: f for f in (bare, datasets_map, datasets_map_processes, datatrove)}

if __name__ == "__main__":
    name, corpus, tokenizer, out = sys.argv[1:]
    print(PEERS[name](Path(corpus), tokenizer, out))

"""Examples/s and peak memory of SFT, DPO or GRPO beside TRL's trainers. It needs no Ray.

Each side has a process of its own, one worker, fp32, AdamW and one epoch of the same examples. Time
runs from making the trainer to the end of the last step. The peak includes saving the model.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tokenmill.checkpoint.folder import ModelFolder
from tokenmill.data.build import build_shards
from tokenmill.data.options import BuildOptions
from tokenmill.data.sources import find_sources
from tokenmill.process import stop_preempting
from tokenmill.storage import Location
from tokenmill.text.templates import with_chat_template
from tokenmill.training.config import Config
from tokenmill.training.execution import choose_execution
from tokenmill.training.plan import plan_run

BATCH, PROMPTS, GROUP, REPLY_TOKENS, KL_WEIGHT, RATE = 16, 4, 8, 48, 0.05, 1e-6
PACKED_LENGTH = 128
PEERS = {"sft": ["packed", "padded"], "dpo": ["precomputed"], "grpo": ["generate"]}


def reward(completions, **_):
    return [-abs(len(completion[0]["content"]) - 40) / 40 for completion in completions]


def read_rows(objective: str, file: Path, count: int) -> list[dict]:
    def said(text: str) -> list[dict]:
        return [{"role": "assistant", "content": text}]

    rows = []
    for row in json.loads(file.read_text()):
        asked = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
        answers = {"completion": said(row["output"])} if objective == "sft" else {}
        if objective == "dpo":
            answers = {side: said(row[side]) for side in ("chosen", "rejected")}
        if objective != "dpo" or row["chosen"] != row["rejected"]:
            rows.append({"prompt": [{"role": "user", "content": asked}]} | answers)
    return rows[:count]


def run_ours(objective: str, model: str, rows: list[dict], folder: Path) -> float:
    from tokenmill.training.loop import train

    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data: dict = {"path": str(folder / "shards")}
    settings = {"objective": objective, "epochs": 1, "batch_size": BATCH, "learning_rate": RATE}
    if objective == "grpo":
        data = {"inputs": str(file), "validation_fraction": 0}
        settings |= {"reward": __file__, "batch_size": PROMPTS, "group_size": GROUP}
        settings |= {"reply_tokens": REPLY_TOKENS, "kl_weight": KL_WEIGHT}
    else:
        tokenizer, options = ModelFolder.open(model).tokenizer, BuildOptions(validation_fraction=0)
        build_shards(find_sources([str(file)]), tokenizer, Location.of(data["path"]), options)
    run = {"dir": str(folder / "run"), "wandb": "disabled"}
    plan = plan_run(Config(run=run, data=data, model={"init": model}, train=settings))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK="0", WORLD_SIZE="1")
    stop_preempting()
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    ends = [time.perf_counter()]
    execution = choose_execution(plan.model, plan.train, gpu=False, workers=1)
    train(plan, execution, lambda _: ends.append(time.perf_counter()))
    return ends[-1] - ends[0]


def run_peer(objective: str, model: str, rows: list[dict], folder: Path, variant: str) -> float:
    import datasets
    import transformers
    import trl

    source = ModelFolder.open(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(str(source.location))
    tokenizer.chat_template = with_chat_template(source.tokenizer).chat_template
    settings: dict = {"per_device_train_batch_size": BATCH}
    extras = {"reward_funcs": reward} if objective == "grpo" else {}
    if variant == "packed":  # as many rows as hold a batch's tokens
        chats = tokenizer.apply_chat_template([row["prompt"] + row["completion"] for row in rows])
        tokens = BATCH * statistics.mean(map(len, chats["input_ids"]))
        settings = {"packing": True, "max_length": PACKED_LENGTH}
        settings["per_device_train_batch_size"] = round(tokens / PACKED_LENGTH)
    elif objective == "dpo":
        settings["precompute_ref_log_probs"] = True
    elif objective == "grpo":
        settings = {"per_device_train_batch_size": PROMPTS * GROUP, "num_generations": GROUP}
        settings |= {"max_completion_length": REPLY_TOKENS, "beta": KL_WEIGHT}
    arguments = getattr(trl, f"{objective.upper()}Config")(
        str(folder),
        num_train_epochs=1,
        learning_rate=RATE,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,  # its default would cost a third more time
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to=[],
        **settings,
    )
    make, dataset = getattr(trl, f"{objective.upper()}Trainer"), datasets.Dataset.from_list(rows)
    began = time.perf_counter()
    trainer = make(
        str(source.location),
        args=arguments,
        train_dataset=dataset,
        processing_class=tokenizer,
        **extras,
    )
    trainer.train()
    seconds = time.perf_counter() - began
    trainer.save_model()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objective", choices=PEERS)
    parser.add_argument("file", type=Path, help="A JSON list with instruction, input and output.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--examples", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        job = given.objective, given.model, read_rows(given.objective, given.file, given.examples)
        with tempfile.TemporaryDirectory() as scratch:
            ours = given.side == "tokenmill"
            seconds = (
                run_ours(*job, Path(scratch)) if ours else run_peer(*job, Path(scratch), given.side)
            )
        print(
            json.dumps(
                [len(job[2]) / seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]
            )
        )
        return
    found: dict[str, list] = {side: [] for side in ["tokenmill", *PEERS[given.objective]]}
    for side in [*found] * given.rounds:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        found[side].append(json.loads(done.stdout.splitlines()[-1]))
    for side, rounds in found.items():
        rate, memory = (statistics.median(column) for column in zip(*rounds, strict=True))
        print(f"{given.objective}, {side}: {rate:.2f} examples/s, {memory / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()

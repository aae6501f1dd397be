"""One rank of either side of a training benchmark. `launch` starts them. None of it uses Ray."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from tokenmill.data.loader import Loader
from tokenmill.data.packing import NO_LABEL
from tokenmill.machine import available_cores
from tokenmill.model.config_json import write_config
from tokenmill.process import stop_preempting
from tokenmill.training.config import Config
from tokenmill.training.execution import choose_execution
from tokenmill.training.plan import plan_run

GPU = torch.cuda.is_available()


def make_plan(data, run, model, train):
    quiet = {"sample_prompts": [], "validate_every": 10**9, "checkpoint_every": 10**9}
    run = {"dir": str(run), "wandb": "disabled"}
    return plan_run(Config(run=run, data={"path": str(data)}, model=model, train=quiet | train))


def launch(side, data, model, train, workers=1, threads=None, **options):
    """Rank 0's result. `side` is "ours" or "peer"."""
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps([side, str(data), folder, model, train, options])
        threads = threads or max(available_cores() // workers, 1)
        shared = {"WORLD_SIZE": workers, "OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"}
        log = Path(folder, "log")
        with log.open("w") as output:
            ranks = [
                subprocess.Popen(
                    [sys.executable, "-m", __name__, job],
                    env=os.environ
                    | {k: str(v) for k, v in {**shared, "RANK": r, "LOCAL_RANK": r}.items()},
                    stdout=output,
                    stderr=output,
                )
                for r in range(workers)
            ]
            if any([rank.wait() for rank in ranks]):  # noqa: C419 (waits for all)
                sys.exit(log.read_text()[-5000:])
        return json.loads(Path(folder, "result.json").read_text())


class Clock:
    """When each step ended, and how much had gone over loopback by then."""

    def __init__(self):
        self.began, self.ends, self.sent = time.perf_counter(), [], []

    def tick(self):
        if GPU:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter() - self.began)
        self.sent.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)


def run_ours(plan, clock):
    from tokenmill.training.loop import train

    rows = []
    execution = choose_execution(plan.model, plan.train, GPU, dist.get_world_size())
    train(plan, execution, lambda row: (rows.append(row), clock.tick())[1])
    return {key: rows[-1].get(key) for key in ("validation_loss", "peak_memory_bytes")}


def as_stock_batch(rows):
    tokens, positions, labels = (torch.from_numpy(array) for array in rows[:3])
    return {
        "input_ids": tokens,
        "position_ids": positions,
        "labels": labels,
        "shift_labels": labels,
    }


class Samples(torch.utils.data.Dataset):
    """Our rows in our order. transformers finds the document boundaries from the positions."""

    def __init__(self, plan, count):
        self.text = Loader(plan.data, "train", plan.train.sequence_length)
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return {k: v[0] for k, v in as_stock_batch(self.text.rows([self.text[number]])).items()}


def run_peer(plan, clock, rate=1e-3, compiled=False, seconds=None):
    """With `seconds`, warmup and decay follow the clock, so the run uses its time exactly."""
    import deepspeed
    import transformers

    from tokenmill.training.zero import bucket_elements  # also spares both sides a native build

    settings, world = plan.train, dist.get_world_size()
    config = transformers.AutoConfig.for_model(**write_config(plan.model), use_cache=False)
    config.output_router_logits = bool(plan.model.experts)
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="flex_attention" if GPU and compiled else "sdpa"
    )
    steps = 100_000 if seconds else settings.steps

    def schedule(step):
        done = (time.perf_counter() - clock.began) / seconds if seconds else step / steps
        return max(min((step + 1) / 20, 1) * min((1 - done) / settings.decay_share, 1), 0)

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            clock.tick()
            late = torch.tensor(int(bool(seconds) and clock.ends[-1] > seconds), device=args.device)
            dist.all_reduce(late)
            control.should_training_stop |= bool(late)

    # Under DeepSpeed, the Trainer silently drops an optimizer or a schedule that it is handed.
    class Scheduled(transformers.Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                optimizer or self.optimizer, schedule
            )
            return self.lr_scheduler

    rows = math.gcd(
        choose_execution(plan.model, plan.train, GPU, world).micro_batch,
        settings.batch_size // world,
    )
    bucket = bucket_elements(model.num_parameters())
    automatic = (
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    arguments = transformers.TrainingArguments(
        str(plan.folder),
        max_steps=steps,
        learning_rate=rate,
        weight_decay=0.1,
        adam_beta2=0.95,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=settings.batch_size // world // rows,
        train_sampling_strategy="sequential",
        bf16=GPU,
        torch_compile=compiled,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=GPU,
        deepspeed={
            **dict.fromkeys(automatic, "auto"),
            "bf16": {"enabled": GPU},
            "zero_optimization": {"stage": settings.zero_stage, "reduce_bucket_size": bucket},
        },
    )
    trainer = Scheduled(
        model,
        arguments,
        train_dataset=Samples(plan, steps * settings.batch_size),
        callbacks=[Timing()],
    )
    trainer.train()
    assert isinstance(trainer.deepspeed, deepspeed.DeepSpeedEngine)
    assert set(trainer.lr_scheduler.base_lrs) == {rate}
    assert set(trainer.lr_scheduler.lr_lambdas) == {schedule}
    return {"validation_loss": stock_validation_loss(model, plan)}


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def stock_validation_loss(model, plan):
    text = Loader(plan.data, "validation", plan.train.sequence_length)
    total = count = 0
    for sample in text.spread(plan.train.validation_rows):
        tokens, positions, labels = (
            torch.from_numpy(a).to(model.device) for a in text.rows([sample])[:3]
        )
        logits = model(tokens, position_ids=positions).logits[0].float()
        total += torch.nn.functional.cross_entropy(logits, labels[0], reduction="sum").item()
        count += int((labels != NO_LABEL).sum())
    return total / count


def main():
    side, data, folder, model, train, options = json.loads(sys.argv[1])
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if GPU:
        torch.cuda.set_device(rank)
    stop_preempting()
    dist.init_process_group(
        "nccl" if GPU else "gloo", f"file://{folder}/group", rank=rank, world_size=world
    )
    plan, clock = make_plan(data, f"{folder}/run", model, train), Clock()
    result = (run_ours if side == "ours" else run_peer)(plan, clock, **options)
    if rank == 0:
        result |= {"ends": clock.ends, "sent": clock.sent}
        Path(folder, "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()

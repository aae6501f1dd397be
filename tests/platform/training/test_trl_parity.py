"""Several steps of each objective against TRL's trainer, on the same batches.

Only the first loss is independent of the gradients, so the later ones check those too.
"""

import pytest
import torch
import transformers

from tests.helpers import load_stock, read_metrics
from tests.platform.training.tuning import tuning_plan
from tokenmill.data.loader import Loader

STEPS, BATCH, RATE = 4, 5, 1e-3
SETTINGS = {
    "steps": STEPS,
    "batch_size": BATCH,  # uneven over two workers
    "micro_batch": 2,
    "learning_rate": RATE,
    "warmup_steps": 0,
    "decay_share": 0,
}


def as_row(objective, examples):
    ids = [example.ids.tolist() for example in examples]
    if objective == "sft":
        learned = examples[0].learned.tolist()
        labels = [token if own else -100 for token, own in zip(ids[0], learned, strict=True)]
        return {"input_ids": ids[0], "labels": labels}
    if objective == "reward":
        return {"chosen_ids": ids[0], "rejected_ids": ids[1]}
    cut = examples[0].learned.argmax()
    return {"prompt_ids": ids[0][:cut], "chosen_ids": ids[0][cut:], "rejected_ids": ids[1][cut:]}


def trl_losses(plan, folder):
    import datasets
    import trl

    objective, loader = plan.train.objective, Loader(plan.shards, "train", 128, whole=True)
    rows = [as_row(objective, loader.examples(loader[n])) for n in range(STEPS * BATCH)]
    name = {"sft": "SFT", "dpo": "DPO", "reward": "Reward"}[objective]

    class InOrder(getattr(trl, f"{name}Trainer")):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(rows)

        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

    model, extras = load_stock(plan.init), {}
    if objective == "reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            plan.init, num_labels=1, pad_token_id=0
        )
        model.score.weight.data.zero_()
    if objective == "dpo":
        extras["ref_model"] = load_stock(plan.init)
    arguments = getattr(trl, f"{name}Config")(
        folder,
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        adam_epsilon=1e-10,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    trainer = InOrder(
        model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(plan.init),
        **extras,
    )
    trainer.train()
    return [(row["loss"], row["grad_norm"]) for row in trainer.state.log_history[:STEPS]]


@pytest.mark.parametrize(
    ("objective", "data", "stage"),
    [("sft", "chats", 2), ("dpo", "pairs", 3), ("reward", "pairs", 1)],
)
def test_losses_and_gradient_norms_are_trls(two, tuning, tmp_path, objective, data, stage):
    settings = SETTINGS | {"zero_stage": stage}
    plan = tuning_plan(tmp_path / "run", objective, tuning / "llama", tuning / data, **settings)
    two.train(plan, stop_at=2)
    two.train(plan)
    losses, norms = zip(*trl_losses(plan, str(tmp_path / "peer")), strict=True)
    rows = read_metrics(tmp_path / "run")
    assert [row["loss"] for row in rows] == pytest.approx(losses, abs=1e-4)
    assert [row["grad_norm"] for row in rows] == pytest.approx(norms, rel=1e-3)
    assert len(set(losses)) == STEPS

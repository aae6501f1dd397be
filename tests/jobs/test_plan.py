import json
import re
import subprocess
import sys

import pytest
import transformers

from tests.pages import PAGES
from tokenmill.planning.gpus import gpu_reported_as
from tokenmill.planning.scaling import Rung, ScalingLaw, fit_law


@pytest.fixture
def plan(tokenmill):
    return lambda *arguments: json.loads(tokenmill("plan", *arguments, "--json")[1])


def test_published_shapes_need_only_their_config(plan):
    transformers.LlamaConfig(max_position_embeddings=4096).save_pretrained("7b-shape")
    whole = plan("7b-shape")
    assert (whole["parameters"], whole["kv_bytes_per_token"]) == (6_738_415_616, 524_288)
    assert whole["flops"] == 6 * whole["parameters"] * whole["tokens"]
    transformers.LlamaConfig(num_key_value_heads=8).save_pretrained("grouped")
    assert plan("grouped/config.json")["kv_bytes_per_token"] == 524_288 / 4
    transformers.MixtralConfig().save_pretrained("experts")
    experts = plan("experts", "--gpu", "H100")
    assert (experts["parameters"], experts["active_parameters"]) == (46_702_792_704, 12_879_925_248)
    assert experts["gpus"]["H100"]["serving"]["tensor_parallel"] == 2


@pytest.mark.parametrize(
    ("preset", "gpu"), [("1b", "L4"), ("7b", "A100-40GB"), ("moe-30b", "L40S")]
)
def test_what_it_recommends_fits(plan, preset, gpu):
    def training(*settings):
        return plan(preset, *settings, "--gpu", f"{gpu}=2")["gpus"][gpu]["training"]

    found = training("train.micro_batch=512", "train.activation_checkpointing=false")
    assert not found["fits_as_configured"]
    advice = [f"train.{key}={value}" for key, value in found["recommended"].items()]
    assert training(*advice, f"train.workers={found['workers']}")["fits_as_configured"]
    assert found["dollars"] == pytest.approx(2 * found["workers"] * found["hours"])


def test_gpus_beyond_the_batchs_rows_add_no_speed(plan):
    def training(workers):
        settings = "train.batch_size=64", "train.zero_stage=2", f"train.workers={workers}"
        return plan("1b", *settings, "--gpu", "H100")["gpus"]["H100"]["training"]

    one, full, idle = map(training, (1, 64, 256))
    assert (
        idle["tokens_per_s"]
        == full["tokens_per_s"]
        == pytest.approx(64 * one["tokens_per_s"], 1e-3)
    )
    assert (full["busy_share"], idle["busy_share"]) == (1, 0.25)
    assert one["link_bytes_per_s"] == 0
    whole = plan("1b", "train.batch_size=64")
    step_seconds = whole["tokens"] / whole["steps"] / full["tokens_per_s"]
    each_way = 2 * whole["parameters"] * 63 / 64
    assert full["link_bytes_per_s"] == pytest.approx(3 * each_way / step_seconds, 1e-3)


@pytest.mark.parametrize("preset", ["1b", "7b", "moe-30b"])
def test_each_zero_stage_needs_less_than_the_one_before(plan, preset):
    found = plan(preset, "train.workers=1024")["gpus"]["H100"]["training"]
    sizes = list(found["memory_bytes_by_stage"].values())
    assert sizes == sorted(sizes, reverse=True)


def test_the_manuals_worked_plans_are_what_it_prints(plan):
    rows = re.findall(
        r"^\| `((?:7b|moe-30b) .*?)` \| (.*) \|$", PAGES["benchmarks.md"].read_text(), re.M
    )
    assert rows
    for settings, cells in rows:
        found = plan(*settings.split(), "--gpu", "H100")["gpus"]["H100"]["training"]
        assert cells.split(" | ") == [
            f"{sum(found['memory_bytes'].values()) / 1e9:.0f}",
            f"{found['busy_share']:.0%}",
            f"{found['link_bytes_per_s'] / 1e9:.0f}",
            f"{found['tokens_per_s'] / 1e6:.2f}M",
            f"{found['hours']:.1f}",
            f"${found['dollars']:,.0f}",
        ]


def test_a_model_that_cannot_fit_gets_no_advice(plan, tokenmill):
    arguments = "7b", "train.workers=1", "--gpu", "L4"
    assert plan(*arguments)["gpus"]["L4"]["training"]["recommended"] is None
    assert "add GPUs" in tokenmill("plan", *arguments)[1]


def test_it_needs_neither_torch_nor_ray():
    command = [sys.executable, "-X", "importtime", "-m", "tokenmill_jobs", "plan", "1b"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "ray"}


def test_gpus_are_known_by_their_drivers_names():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-40GB", "NVIDIA L40S"]
    assert [gpu_reported_as(name).name for name in names] == [
        "H100",
        "H100-PCIe",
        "A100-40GB",
        "L40S",
    ]
    assert gpu_reported_as("NVIDIA L40") is None


def test_the_fit_recovers_a_law_far_beyond_its_ladder():
    law = ScalingLaw(1.69, 406.4, 0.34, 410.7, 0.28)  # Hoffmann and others, 2022
    rungs = [Rung(n, d, law.loss(n, d)) for n in (1e7, 4e7, 1e8) for d in (5e8, 1e9, 2e9)]
    assert fit_law(rungs).loss(7e10, 1.4e12) == pytest.approx(law.loss(7e10, 1.4e12), rel=1e-3)

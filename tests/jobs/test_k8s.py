"""`tokenmill k8s`. The tests in tests/k8s put what it prints to an API server."""

import json

import pytest
import transformers

from tests.k8s.manifests import container_of, generate, groups_of, only, parse, serve_config
from tokenmill.errors import UserError
from tokenmill_jobs.config_files import load_config


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers.MixtralConfig().save_pretrained("models/Big_One")
    transformers.LlamaConfig().save_pretrained("models/7b")


def job_for(tmp_path, *arguments):
    """With the config that its entrypoint would read."""
    objects = parse(generate(*arguments))
    (tmp_path / "sent.yaml").write_text(only(objects, "ConfigMap")["data"]["recipe.yaml"])
    return only(objects, "RayJob"), load_config(str(tmp_path / "sent.yaml"))


def limits(group):
    return container_of(group)["resources"]["limits"]


def test_a_job_has_the_gpus_and_settings_that_plan_advises(tokenmill, tmp_path):
    heavy = "7b", "train.micro_batch=512", "--gpu", "A100-40GB"
    advised = json.loads(tokenmill("plan", *heavy, "--json")[1])["gpus"]["A100-40GB"]["training"]
    job, config = job_for(tmp_path, *heavy, "--gpus-per-node=2")
    group, workers = groups_of(job)["gpu"], advised["workers"]
    assert (config.train.device, config.train.workers) == ("cuda", (workers, workers))
    assert config.train.micro_batch == advised["recommended"]["micro_batch"] < 512
    assert (limits(group)["nvidia.com/gpu"], group["maxReplicas"]) == ("2", workers / 2)
    assert group["minReplicas"] == 0


@pytest.mark.parametrize(("workers", "gpus", "pods"), [("12", "6", 2), ("2:7", "2", 4)])
def test_no_pod_has_more_gpus_than_it_needs(tmp_path, workers, gpus, pods):
    group = groups_of(job_for(tmp_path, "small", f"train.workers={workers}")[0])["gpu"]
    assert (limits(group)["nvidia.com/gpu"], group["maxReplicas"]) == (gpus, pods)


def test_a_cpu_pod_holds_its_worker(tokenmill, tmp_path):
    needed = json.loads(tokenmill("plan", "1b", "--json")[1])["cpu_worker_bytes"]
    groups = groups_of(job_for(tmp_path, "1b", "train.device=cpu")[0])
    assert list(groups) == ["head", "cpu"]
    assert needed < int(limits(groups["cpu"])["memory"].removesuffix("Gi")) << 30 < 2 * needed


def test_a_recipe_arrives_whole_with_its_paths_in_the_storage(tmp_path):
    odd = "a b/$(id) 'x': #\"é\n"
    settings = [f"data.inputs={odd}", "model.init=models/7b", "model.size=null", "model.lora={}"]
    settings += ["train.sample_prompts=['null', '1e3', '']", "stages.sft.data.mix={chats: 2}"]
    settings += ["stages.dpo.data.inputs=hf://datasets/lab/pairs", "train.learning_rate=1e-05"]
    job, config = job_for(tmp_path, "assistant", *settings, "--storage=gs://lab/team/")
    assert odd.strip() not in job["spec"]["entrypoint"]
    placed = [
        f"data.inputs=gs://lab/team/{odd}",
        "run.dir=gs://lab/team/runs/assistant",
        "model.init=gs://lab/team/models/7b",
        "stages.sft.data.mix={chats: null, 'gs://lab/team/chats': 2}",
        "train.device=cuda",
        "train.workers=1",
    ]
    assert config == load_config("assistant", settings + placed)


def test_a_tokenizer_may_be_where_only_the_pods_see_it(tmp_path):
    _, config = job_for(tmp_path, "small", "tokenizer.path=./words")
    assert config.tokenizer.path == "/shared/words"


def test_a_service_is_split_as_plan_advises():
    service = only(parse(generate("models/Big_One", "--replicas=2:5")), "RayService")
    args = serve_config(service)["applications"][0]["args"]
    assert (service["metadata"]["name"], args["model"]) == (
        "serve-big-one",
        "/shared/models/Big_One",
    )
    assert args["engine"] == {"device": "cuda", "tensor_parallel": 2}
    assert limits(groups_of(service)["gpu"])["nvidia.com/gpu"] == "2"
    assert "nvidia.com/gpu" not in limits(groups_of(service)["front"])


def test_everything_goes_to_the_namespace_with_the_image():
    for target in ("--setup", "tiny", "models/7b"):
        text = generate(target, "--namespace=lab", "--image=example.com/mill:1")
        for found in parse(text):
            assert found["metadata"].get("namespace", found["metadata"]["name"]) == "lab"
        assert "image: tokenmill" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "a recipe, a MODEL or --setup"),
        ("7b train.workers=1 --gpu L4", "does not fit on 1 of L4"),
        ("tiny run.dir=/home/me/run", "would be lost"),
        ("tiny run.dir=/shared/../run", "would be lost"),
        ("tiny run.dir=/shared/run --storage s3://lab", "would be lost"),
        ("tiny data.inputs=../text", "leads out of /shared"),
        ("tiny --replicas 2", "are for a MODEL"),
        ("tiny --name Tiny", "small letters"),
        (f"tiny --name {'a' * 48}", "up to 47"),
        ("tiny --node-selector a=b,c", "not a label"),
        ("tiny --storage /data", "give a folder in /shared"),
        ("tiny --device cpu --gpu A100", "does nothing"),
        ("/shared/runs/mine", "add --like"),
        ("./runs/mine", "add --like"),
        ("/shared/runs/mine --like 7b", "is a recipe"),
        ("models/7b --queue q", "are for a recipe"),
        ("models/Big_One --gpus-per-node 1", "needs 2 GPUs"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        generate(*arguments.split())

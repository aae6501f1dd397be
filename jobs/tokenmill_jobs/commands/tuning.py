"""The verbs that make data for tuning, and use its results."""

from typing import Annotated, Literal

from typer import Argument, Option

from tokenmill.errors import UserError, checked
from tokenmill_jobs.commands.arguments import Device, Json, JudgeKey, Out, Quantize


def feedback(
    model: Annotated[str, Argument(help="The MODEL or URL that answers.")],
    prompts: Annotated[list[str], Argument(help="Files of prompts.")],
    principles: Annotated[str, Option(help="A text file, with a principle on each line.")],
    out: Out,
    judge: Annotated[
        str | None, Option(help="The MODEL or URL that critiques, revises and ranks.")
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, help="Use only this many rows of each file.")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="Of an answer or a critique.")] = 512,
    seed: int = 0,
    api_key: Annotated[str | None, Option(envvar="TOKENMILL_EVAL_KEY")] = None,
    judge_key: JudgeKey = None,
    quantize: Quantize = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Have a model critique, revise and rank answers by principles. The same command resumes."""
    from tokenmill.engine.options import EngineOptions
    from tokenmill.evaluation.settings import Settings
    from tokenmill.evaluation.subject import open_subject
    from tokenmill.evaluation.tasks import read_tasks
    from tokenmill.feedback.datasets import read_principles, write_datasets
    from tokenmill.feedback.review import Reviewer
    from tokenmill.storage import Location
    from tokenmill_jobs.console import print_result, progress_bar

    rules = read_principles(principles)
    tasks = read_tasks(prompts, Settings(kind="replies", limit=limit))
    questions = [question for task in tasks for question in task.items]
    if any(question.tools for question in questions):
        raise UserError("feedback is on text, and these prompts offer tools: leave those rows out")
    engine = checked(EngineOptions, quantize=quantize, device=device)
    author = open_subject(model, engine, api_key)
    critic = open_subject(judge, engine, judge_key) if judge else author
    reviewer = Reviewer(author, critic, rules, max_tokens, seed)
    with progress_bar("Reviewing", len(questions)) as show:
        summary = write_datasets(
            reviewer, questions, Location.of(out), lambda n: show(n, "prompts")
        )
    print_result(summary, as_json)


def merge(
    adapter: Annotated[str, Argument(help="A LoRA adapter: a folder, a run or a Hub id.")],
    out: Out,
    base: Annotated[str | None, Option(help="By default, the MODEL that it names.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None, Option(help="By default, the base's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a base and its adapter as one model."""
    from tokenmill.checkpoint.adapters import AdapterFolder
    from tokenmill.checkpoint.folder import ModelFolder
    from tokenmill.checkpoint.merge import merge_adapter
    from tokenmill.storage import Location
    from tokenmill_jobs.console import print_result

    found = AdapterFolder.open(adapter)
    if not (base := base or found.settings.get("base_model_name_or_path")):
        raise UserError(f"{adapter} does not name its base: add --base MODEL")
    merge_adapter(found, ModelFolder.open(base), Location.of(out), dtype)
    print_result({"model": str(Location.of(out))}, as_json)

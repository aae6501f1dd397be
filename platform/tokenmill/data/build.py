"""Builds shards: plan bundles of input, work on each one anywhere, then publish the manifest."""

import contextlib
import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tokenmill.artifacts import fingerprint
from tokenmill.data.duplicates import judge, signature_bytes
from tokenmill.data.holdout import Holdout
from tokenmill.data.options import BuildOptions, chosen_settings
from tokenmill.data.pieces import Bundle, corpus_size, plan_bundles
from tokenmill.data.shards import SHARD_NAME, TOKENIZER_FOLDER, DataManifest, missing_shards
from tokenmill.data.sources import Source, find_sources, sources_fingerprint
from tokenmill.data.tally import SHOWN_PROBLEMS
from tokenmill.data.tasks import Receipt, Signing, Tokenizing, verdicts_file
from tokenmill.errors import InUse, UserError
from tokenmill.storage import Location
from tokenmill.text.templates import with_chat_template
from tokenmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Task = Callable[[Bundle], None]
# Given a title, runs a task on each bundle, and yields them as they finish.
RunTask = Callable[[str, Task, list[Bundle]], Iterable[Bundle]]
_WORK = ".work-"
_NAMED_FILES = 20


def run_here(title: str, task: Task, bundles: list[Bundle]) -> Iterator[Bundle]:
    for bundle in bundles:
        task(bundle)
        yield bundle


def build_shards(
    sources: Sequence[Source],
    tokenizer: Tokenizer,
    out: Location,
    options: BuildOptions,
    run_task: RunTask = run_here,
    in_use: bool = False,
) -> DataManifest:
    """Does nothing if `out` is up to date. If it is `in_use`, refuses to change it.

    A build that fails leaves an earlier one whole, and the same call goes on from where it stopped.
    """
    evaluation = find_sources(options.exclude_overlap)
    inputs = _inputs_fingerprint(sources, evaluation, tokenizer, options)
    built = DataManifest.find(out)
    if built and built.inputs == inputs and not missing_shards(out, built.shards):
        return built

    overlap = None
    if evaluation:
        from tokenmill.data.overlap import Overlap

        overlap = Overlap.of(evaluation, options.encoding)
    DataManifest.claim(out)
    work, bundles = out / f"{_WORK}{inputs}", plan_bundles(sources)
    if options.dedup != "off":
        _judge_repeats(Signing(work, options), bundles, run_task)
    holdout = Holdout.of(options.validation_fraction, corpus_size(sources))
    task = Tokenizing(work, options, out, tokenizer.files, holdout, overlap)
    receipts = _tokenize(task, bundles, run_task)
    files = [str(source.location) for source in sources[:_NAMED_FILES]]
    files += [f"and {len(sources) - len(files):,} more"] * (len(sources) > len(files))
    origin = {"inputs": inputs, "tokenizer": tokenizer.fingerprint, "files": files}
    manifest = _manifest(receipts, options, **origin)
    if in_use and built and built.fingerprint != manifest.fingerprint:
        _tidy(out, built)
        raise InUse(out)
    (with_chat_template(tokenizer) if manifest.has_chats else tokenizer).save(
        out / TOKENIZER_FOLDER
    )
    manifest.write(out)
    _tidy(out, manifest)
    return manifest


def _inputs_fingerprint(
    sources: Sequence[Source],
    evaluation: Sequence[Source],
    tokenizer: Tokenizer,
    options: BuildOptions,
) -> str:
    chosen = chosen_settings(options, BuildOptions)
    chosen.pop("validation_fraction", None)
    if evaluation:
        chosen["exclude_overlap"] = sources_fingerprint(evaluation)
    chat_settings = fingerprint(tokenizer.chat_template, tokenizer.named_tokens)
    always = tokenizer.fingerprint, chat_settings, options.validation_fraction
    return sources_fingerprint(sources, *always, *sorted(chosen.items()))


def _read_result(task: Signing | Tokenizing, bundle: Bundle) -> bytes:
    try:
        return task.result(bundle).read()
    except FileNotFoundError:
        raise UserError(
            f"what a worker wrote to {task.work.parent} is not visible here: on a cluster, write "
            "to a shared disk, or to s3:// or gs://"
        ) from None


def _judge_repeats(task: Signing, bundles: list[Bundle], run_task: RunTask) -> None:
    present, near = set(task.work.children()), task.options.dedup == "near"
    if all(verdicts_file(task.work, bundle) in present for bundle in bundles):
        return
    unsigned = [bundle for bundle in bundles if task.result(bundle) not in present]
    for _ in run_task("Finding duplicates", task, unsigned):
        pass
    signatures, ends = bytearray(), [0]
    for bundle in bundles:
        signatures += _read_result(task, bundle)
        ends.append(len(signatures) // signature_bytes(near))
    verdicts = judge(signatures, near)
    for bundle, (start, end) in zip(bundles, itertools.pairwise(ends), strict=True):
        verdicts_file(task.work, bundle).write(verdicts[start:end])


def _tokenize(task: Tokenizing, bundles: list[Bundle], run_task: RunTask) -> list[Receipt]:
    announced: set[str] = set()
    receipts = _receipts(task, bundles, run_task, announced)
    splits = {shard.split for receipt in receipts for shard in receipt.shards}
    if len(splits) == 1 and task.holdout.fraction:
        holdout = task.holdout.for_few_documents(r for x in receipts for r in x.lowest_ranks)
        return _receipts(dataclasses.replace(task, holdout=holdout), bundles, run_task, announced)
    return receipts


def _receipts(
    task: Tokenizing, bundles: list[Bundle], run_task: RunTask, announced: set[str]
) -> list[Receipt]:
    def receipt_of(bundle: Bundle) -> Receipt:
        receipt = Receipt.model_validate_json(_read_result(task, bundle))
        for shape in sorted(receipt.shapes.keys() - announced):
            log.info("Reading %s", shape)
            announced.add(shape)
        return receipt

    present = set(task.work.children())
    done = {b.index: receipt_of(b) for b in bundles if task.result(b) in present}
    lost = set(missing_shards(task.out, [shard for r in done.values() for shard in r.shards]))
    done = {n: r for n, r in done.items() if lost.isdisjoint(shard.file for shard in r.shards)}
    if done:
        log.info("Resuming: %d of %d parts were done", len(done), len(bundles))
    for bundle in run_task("Tokenizing", task, [b for b in bundles if b.index not in done]):
        done[bundle.index] = receipt_of(bundle)
    return [done[bundle.index] for bundle in bundles]


def _manifest(receipts: Sequence[Receipt], options: BuildOptions, **origin: Any) -> DataManifest:
    counts, shapes, lengths = (
        dict(sum((getattr(receipt, name) for receipt in receipts), Counter[Any]()))
        for name in ("counts", "shapes", "lengths")
    )
    all_problems = (problem for receipt in receipts for problem in receipt.problems)
    problems = list(map(str, itertools.islice(all_problems, SHOWN_PROBLEMS)))
    for problem in problems:
        log.warning("Skipped %s", problem)
    if not lengths:
        losses = "".join(f", {name.replace('_', ' ')}: {n:,}" for name, n in counts.items())
        raise UserError(f"there is no text to train on in the inputs{losses}")
    are_pairs = {shape.startswith("pairs") for shape in shapes}
    if len(are_pairs) > 1:
        raise UserError(
            f"the inputs hold {'; '.join(shapes)}. Preference pairs need shards of their own: "
            "build them apart, or choose one --kind"
        )
    return DataManifest(
        **origin | counts,
        validation_fraction=options.validation_fraction,
        options=chosen_settings(options, BuildOptions),
        pairs=True in are_pairs,
        shapes=shapes,
        lengths=dict(sorted(lengths.items())),
        first_skipped_rows=problems,
        shards=[shard for receipt in receipts for shard in receipt.shards],
    )


def _tidy(out: Location, manifest: DataManifest) -> None:
    listed = {shard.file for shard in manifest.shards}
    for file in out.children():
        is_scrap = file.name.startswith(_WORK) or file.is_staged
        if is_scrap or (SHARD_NAME.fullmatch(file.name) and file.name not in listed):
            with contextlib.suppress(FileNotFoundError):
                file.delete()

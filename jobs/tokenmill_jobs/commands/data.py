"""The verbs that make and show tokenizers and shards."""

import itertools
from typing import Annotated, Literal

from typer import Argument, Option

from tokenmill.errors import checked
from tokenmill_jobs.commands.arguments import Cluster, Detach, Json, Out, as_mapping, is_for_cluster

Inputs = Annotated[
    list[str], Argument(help="Files, folders or globs: local, s3://, gs:// or hf://datasets/.")
]
Kind = Annotated[
    Literal["text", "chat", "pairs"] | None, Option(help="What rows hold, if their fields mislead.")
]
Map = Annotated[
    list[str] | None,
    Option("--map", help="PART=FIELD, such as text=body or prompt=q. May be repeated."),
]
Rows = Annotated[str | None, Option(help="A dotted path to rows that are nested in others.")]
Split = Annotated[
    Literal["file", "paragraph", "line"], Option(help="What a document is, in a text file.")
]
Encoding = Annotated[str | None, Option(help="Of files in a code page such as cp1251.")]
SkipBadRows = Annotated[bool, Option("--skip-bad-rows", help="Count them instead of stopping.")]


def tokenizer(
    inputs: Inputs,
    out: Out,
    vocab_size: int = 32_768,
    algorithm: Literal["bpe", "unigram"] = "bpe",
    kind: Kind = None,
    fields: Map = None,
    rows: Rows = None,
    split: Split = "file",
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    as_json: Json = False,
) -> None:
    """Train a byte-level tokenizer."""
    from tokenmill.data.options import ReadOptions
    from tokenmill.data.sources import find_sources
    from tokenmill.data.vocabulary import build_tokenizer
    from tokenmill.storage import Location
    from tokenmill_jobs.console import print_result

    reading = {"rows": rows, "split": split, "encoding": encoding, "skip_bad_rows": skip_bad_rows}
    options = checked(
        ReadOptions, kind=kind, map=as_mapping("--map", fields, "text=body"), **reading
    )
    folder = Location.of(out)
    sources = find_sources(inputs, exclude=folder)
    manifest = build_tokenizer(sources, vocab_size, folder, options, algorithm)
    print_result({"tokenizer": str(folder)} | manifest.model_dump(exclude={"inputs"}), as_json)


def build(
    inputs: Inputs,
    tokenizer: Annotated[str, Option(help="A tokenizer folder, or any MODEL.")],
    out: Out,
    kind: Kind = None,
    fields: Map = None,
    rows: Rows = None,
    split: Split = "file",
    encoding: Encoding = None,
    skip_bad_rows: SkipBadRows = False,
    dedup: Annotated[
        Literal["off", "exact", "near"], Option(help="Remove repeated documents.")
    ] = "off",
    exclude_overlap: Annotated[
        list[str] | None, Option(help="Remove documents that quote these files. May be repeated.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="Cut longer documents short.")] = None,
    validation_fraction: float = 0.01,
    workers: Annotated[int | None, Option(min=1, help="By default, as many as pay.")] = None,
    cluster: Cluster = None,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Tokenize texts, chats or preference pairs into shards. The same command resumes."""
    given = dict(locals())
    from tokenmill.checkpoint.folder import find_model
    from tokenmill.data.build import build_shards
    from tokenmill.data.inspection import summarize
    from tokenmill.data.options import BuildOptions
    from tokenmill.data.sources import find_sources
    from tokenmill.storage import Location
    from tokenmill.text.tokenizer import Tokenizer
    from tokenmill_jobs.console import print_result
    from tokenmill_jobs.data_job import TaskRunner
    from tokenmill_jobs.launcher import Launcher

    options = checked(
        BuildOptions,
        kind=kind,
        map=as_mapping("--map", fields, "text=body"),
        rows=rows,
        split=split,
        encoding=encoding,
        skip_bad_rows=skip_bad_rows,
        dedup=dedup,
        exclude_overlap=exclude_overlap or [],
        max_tokens=max_tokens,
        validation_fraction=validation_fraction,
    )
    if is_for_cluster(cluster, detach):
        from tokenmill_jobs.cluster.submission import check_spelling, run_on

        check_spelling([*inputs, *options.exclude_overlap])
        run_on(cluster, "data build", given | {"cluster": None, "detach": False}, None, detach)
        return
    folder = Location.of(out)
    sources = find_sources(inputs, exclude=folder)
    encoder = Tokenizer.load(find_model(tokenizer, weights=False))
    with Launcher() as launcher:
        manifest = build_shards(sources, encoder, folder, options, TaskRunner(launcher, workers))
    print_result(summarize(manifest, zeros=as_json), as_json)


def inspect(
    folder: Annotated[str, Argument(help="Of shards, or of the run that built them.")],
    show: Annotated[int, Option(min=0, help="Decode this many rows.")] = 0,
    as_json: Json = False,
) -> None:
    """Count what a shard set holds, and show which tokens are learned."""
    from tokenmill.data.inspection import decoded_rows, row_lengths, summarize
    from tokenmill.data.shards import DataManifest
    from tokenmill.storage import Location
    from tokenmill_jobs.console import print_histogram, print_result, print_rows

    location = Location.of(folder)
    location = location / "data" if DataManifest.find(location / "data") else location
    manifest = DataManifest.read(location)
    summary, lengths = summarize(manifest, zeros=as_json), row_lengths(location, manifest)
    rows = list(itertools.islice(decoded_rows(location, manifest), show))
    print_result(summary | ({"lengths": lengths, "rows": rows} if as_json else {}), as_json)
    if not as_json:
        print_histogram("rows by length in tokens", lengths)
        print_rows(rows)

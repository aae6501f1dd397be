"""Decides which documents repeat earlier ones, from a signature of each."""

import hashlib
from collections.abc import Sequence

import numpy as np

from tokenmill.data.entries import Entry
from tokenmill.data.records import Passage

VERDICTS = (None, "exact_duplicates", "near_duplicates")
_DIGEST_BYTES = 16


def signature_bytes(near: bool) -> int:
    if not near:
        return _DIGEST_BYTES
    from tokenmill.data.minhash import HASHES

    return _DIGEST_BYTES + HASHES


def sign(group: Sequence[Entry], near: bool) -> bytes:
    """For each entry, a digest of all of it, and then a MinHash sketch if `near`."""
    wholes = (e.text if isinstance(e.document, Passage) else repr(e.document) for e in group)
    digests = b"".join(hashlib.sha256(whole.encode()).digest()[:_DIGEST_BYTES] for whole in wholes)
    if not near:
        return digests
    from tokenmill.data.minhash import sketch

    table = np.frombuffer(digests, np.uint8).reshape(-1, _DIGEST_BYTES)
    sketches = sketch([entry.text for entry in group], table.view(np.uint64)[:, 0].copy())
    return np.hstack([table, sketches]).tobytes()


def judge(signatures: bytes | bytearray, near: bool) -> bytes:
    """For each signature, an index into VERDICTS. The first of a kind is kept."""
    table = np.frombuffer(signatures, np.uint8).reshape(-1, signature_bytes(near))
    verdicts = np.zeros(len(table), np.uint8)
    if near:
        from tokenmill.data.minhash import near_repeats

        verdicts[near_repeats(table[:, _DIGEST_BYTES:])] = VERDICTS.index("near_duplicates")
    high, low = table[:, :_DIGEST_BYTES].view(np.uint64).T
    order = np.lexsort((low, high))
    repeats = (np.diff(high[order]) == 0) & (np.diff(low[order]) == 0)
    verdicts[order[1:][repeats]] = VERDICTS.index("exact_duplicates")
    return verdicts.tobytes()

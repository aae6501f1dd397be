"""Changes logits by what a request has said so far: penalties, biases and grammars."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tokenmill.engine.request import Request
from tokenmill.engine.transfer import upload
from tokenmill.kernels.interface import Kernels


def steer(kernels: Kernels, logits: Tensor, rows: Sequence[tuple[int, Request]]) -> None:
    """Each row must follow its request's last token."""
    masked, masks = [], []
    for row, request in rows:
        params, matcher = request.params, request.matcher
        if params.repetition_penalty != 1:
            seen = upload(np.unique(request.tokens), logits.device)
            own, penalty = logits[row, seen], params.repetition_penalty
            logits[row, seen] = (own / penalty).where(own > 0, own * penalty)
        if shifts := _shifts(request):
            tokens = upload(np.array(list(shifts)), logits.device)
            amounts = upload(np.array(list(shifts.values()), np.float32), logits.device)
            logits[row, tokens] += amounts.to(logits.dtype)
        if matcher:
            masked.append(row)
            masks.append(matcher.allowed_after(request.tokens[request.prompt_length :]))
    if masked:
        kernels.forbid(logits, *(upload(np.array(x), logits.device) for x in (masked, masks)))


def _shifts(request: Request) -> dict[int, float]:
    params, shifts = request.params, dict(request.params.logit_bias)
    if params.presence_penalty or params.frequency_penalty:
        for token, count in Counter(request.tokens[request.prompt_length :]).items():
            penalty = params.presence_penalty + count * params.frequency_penalty
            shifts[token] = shifts.get(token, 0) - penalty
    return shifts

"""Holds an answer to a grammar, through llguidance."""

import functools
import subprocess
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.errors import UserError

if TYPE_CHECKING:
    from tokenmill.checkpoint.folder import ModelFolder


class Matcher:
    """One answer's place in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._consumed = matcher, 0

    def copy(self) -> "Matcher":
        """Of one that has not begun."""
        return Matcher(self._matcher.deep_copy())

    def allowed_after(self, tokens: list[int]) -> np.ndarray:
        """A bit for each token, given the answer so far."""
        self._matcher.consume_tokens(tokens[self._consumed :])
        self._consumed = len(tokens)
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32)

    def check(self) -> None:
        """One that has failed allows only the end token, which must not pass for a real ending."""
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().split())[:400]
            raise UserError(f"the schema or pattern cannot be followed: {reason}")


@functools.lru_cache(256)
def _survives_trial(lark: str) -> bool:
    command = [sys.executable, "-m", f"{__name__}_trial"]
    return subprocess.run(command, input=lark.encode(), capture_output=True).returncode == 0


class Grammars:
    def __init__(self, model: "ModelFolder") -> None:
        self._model = model

    def compile(self, lark: str) -> Matcher:
        """It may take a second, without the GIL."""
        import llguidance

        if not _survives_trial(lark):
            raise UserError(
                "the schema or pattern is too deep or too large to compile: simplify it"
            )
        limits = llguidance.LLParserLimits(verbose_errors=False)
        compiled = llguidance.LLMatcher(self._tokenizer, lark, log_level=0, limits=limits)
        matcher = Matcher(compiled)
        matcher.allowed_after([])  # some faults show only now
        matcher.check()
        return matcher

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import llguidance

        described, ends = self._model.tokenizer.backend.to_str(), sorted(self._model.stop_tokens)
        try:
            return llguidance.LLTokenizer(described, eos_token=ends)
        except ValueError as error:
            raise UserError(f"this model's tokenizer cannot follow a grammar: {error}") from None

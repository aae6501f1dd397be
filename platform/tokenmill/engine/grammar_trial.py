"""Compiles the grammar on standard input within tight limits. It exits with 0 if it survives.

A few kilobytes of schema can overflow llguidance's stack or take gigabytes, so no grammar reaches
the engine's process untried.
"""

import re
import resource
import sys
import threading

import llguidance

_LIMITS = {resource.RLIMIT_CPU: 5, resource.RLIMIT_DATA: 512 << 20, resource.RLIMIT_CORE: 0}
_STACK_BYTES = 1 << 20  # a part of what the engine's threads have


def _compile(lark: str) -> None:
    any_token = re.sub(r"<\[[\d,]+\]>", "<[1]>", lark)  # this tokenizer has only bytes
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), any_token, log_level=0).compute_bitmask()


if __name__ == "__main__":
    for kind, limit in _LIMITS.items():
        resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()

"""Who holds which block of the KV cache. A full block is known by all the tokens up to its end."""

import hashlib
import itertools
from array import array
from collections import OrderedDict

from tokenmill.engine.request import Request


class BlockPool:
    def __init__(self, blocks: int, block_tokens: int, version: str = "") -> None:
        self.size, self.block_tokens = blocks, block_tokens
        self.version = version  # of the weights: what other weights computed is never found
        self._holders = [0] * blocks
        # A stack: reusing the latest block leaves the rest of the pool untouched, and unbacked.
        self._blank = list(reversed(range(blocks)))
        self._unheld: OrderedDict[int, None] = OrderedDict()  # cached, least recently used first
        self._blocks: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unheld)

    def admit(self, request: Request) -> bool:
        """Shares what is cached of a request and makes room for the rest, or takes nothing."""
        # The token before an output is always computed, for its logits.
        digests = self._digests_of(request, request.next_output - 1)
        known = itertools.takewhile(self._blocks.__contains__, digests)
        found = [self._blocks[digest] for digest in known]
        in_use = sum(self._holders[block] > 0 for block in found)
        if self._blocks_for(len(request.tokens)) - in_use > self.free:
            return False
        for block in found:
            self._unheld.pop(block, None)
            self._holders[block] += 1
        request.blocks, request.computed = found, len(found) * self.block_tokens
        return self.grow(request, len(request.tokens))

    def grow(self, request: Request, length: int) -> bool:
        """Makes room for `length` tokens, or takes nothing."""
        missing = self._blocks_for(length) - len(request.blocks)
        if missing > self.free:
            return False
        for _ in range(missing):
            request.blocks.append(self._blank.pop() if self._blank else self._evict())
            self._holders[request.blocks[-1]] = 1
        return True

    def publish(self, request: Request) -> None:
        """Offers the request's full blocks to others, even in the step that computes them: each
        layer stores all of a step's keys before it reads any."""
        length = min(request.computed, len(request.tokens))
        digests = self._digests_of(request, length)
        for index in reversed(range(len(digests))):
            block, digest = request.blocks[index], digests[index]
            if block in self._digests:
                break
            if digest not in self._blocks:
                self._blocks[digest], self._digests[block] = block, digest

    def release(self, request: Request) -> None:
        # From the end, so that a prefix outlives what follows it.
        for block in reversed(request.blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0 and block in self._digests:
                self._unheld[block] = None
            elif self._holders[block] == 0:
                self._blank.append(block)
        request.blocks, request.computed = [], 0

    def _evict(self) -> int:
        block, _ = self._unheld.popitem(last=False)
        del self._blocks[self._digests.pop(block)]
        return block

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_tokens)

    def _digests_of(self, request: Request, length: int) -> list[bytes]:
        """Of the full blocks in the first `length` tokens. SHA-256, so that none can be forged."""
        digests, size, length = request.digests, self.block_tokens, min(length, request.shareable)
        for start in range(len(digests) * size, length - size + 1, size):
            root = ascii((self.version, request.params.adapter, request.params.cache_salt)).encode()
            tokens = array("I", request.tokens[start : start + size]).tobytes()
            digests.append(hashlib.sha256((digests[-1] if digests else root) + tokens).digest())
        return digests[: length // size]

"""Who holds which block of the KV cache."""

from tokenmill.engine.request import Request


class BlockPool:
    def __init__(self, blocks: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.capacity = blocks * block_tokens
        # A stack: reusing the latest block leaves the rest of the pool untouched, and unbacked.
        self.free = list(reversed(range(blocks)))

    def grow(self, request: Request) -> bool:
        """Makes room for all of the request's tokens, or takes nothing."""
        missing = -(-len(request.tokens) // self.block_tokens) - len(request.blocks)
        if missing > len(self.free):
            return False
        request.blocks.extend(self.free.pop() for _ in range(missing))
        return True

    def release(self, request: Request) -> None:
        self.free.extend(reversed(request.blocks))
        request.blocks.clear()
        request.computed = 0

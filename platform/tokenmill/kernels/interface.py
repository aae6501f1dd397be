"""What a device must provide. T counts tokens; torch modules are passed for their weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

BLOCK_TOKENS = 32

# A token's noise is a 32-bit hash of its id and a draw's key. Each half of the key is added, and
# followed by rounds of `x ^= x >> 16; x *= factor`. The scale keeps the result below 1 in fp32.
NOISE_FACTORS = (0x21F0AAAD, 0x735A2D97)
NOISE_SCALE = 2.0**-32 * (1 - 2.0**-22)


class Routing(NamedTuple):
    logits: Tensor  # [T, experts]
    choices: Tensor  # [T, top_k]
    weights: Tensor  # [T, top_k]


class KvPages(NamedTuple):
    """One layer's cache, in blocks of BLOCK_TOKENS. The layout is the device's own."""

    keys: Tensor
    values: Tensor
    scales: Tensor  # of each key and each value. Empty unless they are int8


class PageMap(NamedTuple):
    """Where a step's tokens are in the cache. The tokens of a sequence are adjacent, in order."""

    positions: Tensor  # [T]
    owners: Tensor  # [T], rows of `tables`
    tables: Tensor  # [sequences, blocks], block ids


class Draws(NamedTuple):
    """How to pick a token from each row of logits. All are [rows]."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 keeps all
    top_p: Tensor
    min_p: Tensor
    key: Tensor  # 63 random bits


class Kernels(Protocol):
    def embed(self, ids: Tensor, table: nn.Embedding) -> Tensor: ...

    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    def normalize(self, x: Tensor, norm: nn.RMSNorm | nn.LayerNorm) -> Tensor: ...

    def project(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        """Each layer applied to `x`. A device may fuse or quantize them."""

    def add_low_rank(
        self, y: Tensor, x: Tensor, downs: Tensor, ups: Tensor, slots: Tensor
    ) -> Tensor:
        """`y + x @ downs[n].T @ ups[n]` for each row whose slot is n + 1. It may overwrite `y`."""

    def unembed(self, hidden: Tensor, weight: Tensor) -> Tensor: ...

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        """Cosines and sines in fp32, [T, 2, head_dim / 2]."""

    def rotate(self, x: Tensor, rotation: Tensor) -> Tensor:
        """Turns channel i of each head with channel i + head_dim / 2."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def gelu(self, x: Tensor) -> Tensor:
        """The tanh approximation."""

    def route(self, x: Tensor, router: nn.Linear, top_k: int, normalize: bool) -> Routing: ...

    def mix_experts(
        self, x: Tensor, routing: Routing, gate: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        """The weighted sum of each token's SwiGLU experts. Weights are [experts, out, in]."""

    def activations(self, weight: Tensor) -> Tensor:
        """An empty tensor with the device and dtype in which a model with `weight` computes."""

    def kv_pages(self, blocks: int, kv_heads: int, head_dim: int, like: Tensor) -> KvPages:
        """An empty cache with the device and dtype of `like`."""

    def paged_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, pages: KvPages, page_map: PageMap
    ) -> Tensor:
        """Stores the keys and values, then attends causally within each sequence."""

    def forbid(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """In `rows`, sets to minus infinity each logit whose bit in the int32 words is clear."""

    def sample(self, logits: Tensor, vocabulary: int, draws: Draws) -> Tensor:
        """A token below `vocabulary` for each row, from those that top-k, top-p and min-p keep.

        Tokens that tie with the last one kept are kept too. They race: each takes an exponential
        time, made from its noise, over its probability. So two models that draw with one key
        mostly agree, which is what a draft needs.
        """

    def in_place(self, x: Tensor, change: Callable[[Tensor], object]) -> None:
        """Lets torch code, such as a collective, change `x` when its turn comes."""

    def capture(self, function: Callable[..., Tensor], *inputs: Tensor) -> Callable[[int], Tensor]:
        """Returns `run(n)`: `function` of the first n rows that `inputs` hold at that time.

        The result is valid until the next run. A device may pad the inputs with rows of zeros.
        """

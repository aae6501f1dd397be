"""The one engine behind `generate`, the Python API and the server."""

import random
import uuid
from collections.abc import Generator, Iterable, Iterator, Sequence

from tokenmill.engine.blocks import BlockPool
from tokenmill.engine.grammar import Matcher
from tokenmill.engine.options import EngineOptions
from tokenmill.engine.relay import Endings, Relay
from tokenmill.engine.request import Output, Request, SamplingParams, Score
from tokenmill.engine.runner import Runner
from tokenmill.engine.sampler import Picks, Sampler
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation import Drafter, Speculation
from tokenmill.errors import UserError
from tokenmill.kernels.interface import BLOCK_TOKENS
from tokenmill.model.decoder import Decoder

# Reading the weights takes about as long as the arithmetic of this many tokens.
_FIXED_COST = {"cpu": 10, "cuda": 64}


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        blocks: int,
        options: EngineOptions,
        vocabulary: int,
        stop_tokens: frozenset[int] = frozenset(),
        drafter: Drafter | None = None,
        version: str = "",
    ) -> None:
        """`loading.load_engine` makes one from a model folder."""
        pool = BlockPool(blocks, BLOCK_TOKENS, version)
        self.scheduler = Scheduler(pool, options.step_tokens, options.max_sequences)
        self.runner = Runner(decoder, blocks, options)
        self.sampler = Sampler(decoder.kernels, vocabulary)
        device = self.runner.device.type
        self.speculation = drafter and Speculation(drafter, self.scheduler, _FIXED_COST[device])
        # Whether a step is queued before the last one's tokens are read. Guesses need them first.
        self.overlaps = device == "cuda" and not drafter
        self.max_length = min(decoder.config.context, blocks * BLOCK_TOKENS)
        self._vocabulary = vocabulary
        self.stop_tokens = dict.fromkeys(["", *options.adapters], stop_tokens)  # by adapter
        self._unread: Picks | None = None

    def requests(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        alternatives: int | None = None,
        score_prompt: bool = False,
        matcher: Matcher | None = None,
    ) -> list[Request]:
        """Checks a prompt, and returns a request for each choice.

        With a number of `alternatives`, outputs have scores. With `score_prompt` too, the first
        outputs are the prompt's own tokens, from its second.
        """
        self._check(prompt, params)
        more = self.max_length - len(prompt) if params.max_tokens is None else params.max_tokens
        stop_tokens = frozenset() if params.ignore_eos else self.stop_tokens[params.adapter]
        first = 1 if score_prompt and alternatives is not None else len(prompt)
        # Seeded by text, because an int and its negative would give the same stream.
        keys = random.Random(None if params.seed is None else str(params.seed))
        shared = params, len(prompt) + more, stop_tokens, first
        return [
            Request(
                list(prompt),
                *shared,
                keys.getrandbits(63),
                alternatives,
                matcher and matcher.copy(),
            )
            for _ in range(params.n)
        ]

    def step(self) -> list[Output]:
        batch = self.scheduler.schedule()
        if self.speculation:
            batch = self.speculation.extend(batch)
        logits = self.runner.forward(batch, self._unread)
        due = [self._unread, self.sampler.sample(logits, batch)]
        can_wait = self.overlaps and not any(chunk.request.steered for chunk in batch)
        self._unread = due.pop() if can_wait else None
        return [
            output
            for picks in filter(None, due)
            for output in self.scheduler.record(picks.batch, picks.tokens(), picks.scores())
        ]

    def score(self, tokens: Sequence[int], adapter: str = "") -> list[Score]:
        """Of each token but the first."""
        ((_, (scores,)),) = self.score_endings([(tokens[:1], [tokens[1:]])], 0, adapter)
        return scores

    def score_endings(
        self, groups: Iterable[Endings], alternatives: int = 0, adapter: str = ""
    ) -> Iterator[tuple[int, list[list[Score]]]]:
        """Yields each group's number and its endings' scores, as they are finished."""
        params = SamplingParams(max_tokens=0, temperature=0, adapter=adapter)

        def request_for(tokens: list[int]) -> Request:
            return self.requests(tokens, params, alternatives, score_prompt=True)[0]

        relays = [Relay(*group, request_for) for group in groups]
        yield from ((n, relay.scores()) for n, relay in enumerate(relays) if not relay.requests)
        numbers = {request: n for n, relay in enumerate(relays) for request in relay.requests}
        for output in self.run([relay.requests[0] for relay in relays if relay.requests]):
            relay = relays[numbers[output.request]]
            relay.add(output)
            if output.finish_reason and not output.request.heir:
                yield numbers[output.request], relay.scores()

    def run(self, requests: Sequence[Request]) -> Generator[Output, None, None]:
        """For a caller that has the engine to itself. Leaving early ends the requests."""
        for request in requests:
            self.scheduler.add(request)
        try:
            while not self.scheduler.idle:
                try:
                    outputs = self.step()
                except BaseException:  # such as Ctrl-C: blocks may be published but not computed
                    self.scheduler.pool.version = uuid.uuid4().hex
                    raise
                yield from outputs
        finally:
            for request in [*self.scheduler.waiting, *self.scheduler.running]:
                self.scheduler.remove(request)

    def generate(self, prompts: Sequence[Sequence[int]], params: SamplingParams) -> list[list[int]]:
        """Each choice's continuation of each prompt, with the stop token if one ended it."""
        requests = [request for prompt in prompts for request in self.requests(prompt, params)]
        continuations: dict[Request, list[int]] = {request: [] for request in requests}
        for output in self.run(requests):
            continuations[output.request].append(output.token)
        return list(continuations.values())

    def _check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        more = 1 if params.max_tokens is None else params.max_tokens
        if len(prompt) + more > self.max_length:
            wish, remedy = (
                (f" and asks for {more} more", " or lower max_tokens") if more else ("", "")
            )
            raise UserError(
                f"the prompt has {len(prompt)} tokens{wish}, "
                f"but the limit is {self.max_length} in all: shorten it{remedy}"
            )
        if params.adapter not in self.stop_tokens:
            raise UserError(f"no adapter named {params.adapter} was loaded")
        if not prompt or min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise UserError(f"a prompt needs token ids from 0 to {self._vocabulary - 1}")
        if max(params.logit_bias, default=0) >= self._vocabulary:
            raise UserError(f"logit_bias needs token ids from 0 to {self._vocabulary - 1}")

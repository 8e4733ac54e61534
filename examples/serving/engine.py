"""Continuous batching: requests join and leave between steps, and prompts share steps with decoding."""

import operator
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from attn.cache import OutOfPages, Step
from examples.serving.model import PagedLlama


@dataclass(eq=False)
class Request:
    number: int
    prompt_length: int
    tokens: list[int]
    sequence: int = -1  # its id in the cache, while it runs

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Graph(NamedTuple):
    recording: torch.cuda.CUDAGraph
    tokens: Tensor
    choices: Tensor


class Engine:
    """Decodes greedily. A step takes at most `step_tokens` tokens, so a long prompt never stalls the others."""

    def __init__(self, model: PagedLlama, step_tokens: int = 256, graphs: bool = True) -> None:
        self.model, self.cache, self.step_tokens = model, model.cache, step_tokens
        self.use_graphs = graphs and self.cache.device.type == "cuda"
        self.graphs: dict[int, Graph] = {}
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.tally = Counter[str]()

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int, stops: Collection[int]) -> Iterator[Request]:
        """Yields each request as it ends."""
        for number, prompt in enumerate(prompts):
            if not 0 < len(prompt) <= self.cache.max_length - new_tokens:
                raise ValueError(
                    f"prompt {number + 1} has {len(prompt)} tokens and may get {new_tokens} more, "
                    f"but a sequence holds from 1 to {self.cache.max_length}"
                )
        self.waiting += (Request(number, len(prompt), list(prompt)) for number, prompt in enumerate(prompts))
        try:
            yield from self._serve(new_tokens, stops)
        finally:
            # A failure or a caller who stops early must not leave these requests to the next call.
            self.waiting.clear()
            while self.running:
                self._remove(self.running[-1])

    def _serve(self, new_tokens: int, stops: Collection[int]) -> Iterator[Request]:
        while self.waiting or self.running:
            # One at a time, so that each finds the prefix that the one before has written.
            if self.waiting and len(self.running) < self.cache.max_batch:
                self._admit(self.waiting.popleft())
            for request in self._step():
                if request.tokens[-1] in stops or len(request.reply) == new_tokens:
                    self._remove(request)
                    yield request

    def _admit(self, request: Request) -> None:
        def common(other: Request) -> int:
            """The last token is never shared: its logits are needed."""
            cached = other.tokens[: self.cache.length(other.sequence)]
            return sum(takewhile(bool, map(operator.eq, request.tokens[:-1], cached)))

        donor = max(self.running, key=common, default=None)
        request.sequence = self.cache.allocate() if donor is None else self.cache.fork(donor.sequence, common(donor))
        self.running.append(request)

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        self.cache.free(request.sequence)

    def _step(self) -> list[Request]:
        """Runs the model once. Returns the requests that got a new token."""
        while True:
            chunks = self._chunks()
            counts = {request.sequence: len(chunk) for request, chunk in chunks.items()}
            size = self._graph_size(counts.values())
            try:
                step = self.cache.reserve(counts, pad_sequences=size, pad_tokens=size)
                break
            except OutOfPages:
                if len(self.running) == 1:
                    raise
                # The newest request gives up its pages, and will be computed again.
                self.waiting.appendleft(self.running[-1])
                self._remove(self.running[-1])
                self.tally["requests put back"] += 1

        tokens = [token for chunk in chunks.values() for token in chunk]
        self.tally.update({"steps": 1, "tokens computed": len(tokens)})
        if size is None:
            last_rows = self.model.tensor(list(counts.values())).cumsum(0) - 1
            choices = self.model.logits(self.model.tensor(tokens), step, last_rows).argmax(-1)
        else:
            choices = self._replay(tokens + [0] * (size - len(tokens)), step)

        advanced = []
        for request, choice in zip(chunks, choices.tolist(), strict=False):
            if self.cache.length(request.sequence) == len(request.tokens):
                request.tokens.append(choice)
                advanced.append(request)
        return advanced

    def _chunks(self) -> dict[Request, list[int]]:
        """The tokens that each request feeds to this step, oldest request first."""
        chunks, room = {}, self.step_tokens
        for request in self.running:
            start = self.cache.length(request.sequence)
            if chunk := request.tokens[start : start + room]:
                chunks[request] = chunk
                room -= len(chunk)
        return chunks

    def _graph_size(self, counts: Collection[int]) -> int | None:
        """Steps that only decode are padded to a power of two, so that a few graphs serve them all."""
        if not self.use_graphs or max(counts) > 1:
            return None
        return min(1 << (len(counts) - 1).bit_length(), self.cache.max_batch)

    def _replay(self, tokens: list[int], step: Step) -> Tensor:
        with torch.cuda.device(self.cache.device):
            if len(tokens) not in self.graphs:
                recording, held = torch.cuda.CUDAGraph(), self.model.tensor(tokens)
                self.model.logits(held, step)  # compiles the kernels; writing the same tokens twice does no harm
                with torch.cuda.graph(recording, stream=torch.cuda.Stream()):
                    self.graphs[len(tokens)] = Graph(recording, held, self.model.logits(held, step).argmax(-1))
            graph = self.graphs[len(tokens)]
            graph.tokens.copy_(torch.tensor(tokens))
            graph.recording.replay()
        self.tally["graph replays"] += 1
        return graph.choices

"""Batching across requests: the model answers at once all those that arrived while it was busy.

So a lone request never waits for others, and batches grow with the load.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from finetune.search.records import Where
from finetune.search.results import Result


class Options(NamedTuple):
    """These decide what is searched, reranked or proposed, so only requests with the same ones share a pass."""

    top: int
    where: Where


RankBatch = Callable[[list[list[str]], Options], list[list[Result]]]


@dataclass(frozen=True)
class _Waiting:
    turns: list[str]
    options: Options
    client_has_left: Callable[[], Awaitable[bool]]
    results: asyncio.Future[list[Result]]


class Batcher:
    def __init__(self, rank: RankBatch, max_batch: int, max_waiting: int) -> None:
        self._rank, self._max_batch = rank, max_batch
        self._queue = asyncio.Queue[_Waiting](max_waiting)

    async def rank(
        self, turns: list[str], options: Options, client_has_left: Callable[[], Awaitable[bool]]
    ) -> list[Result]:
        """Raises `asyncio.QueueFull` at once if too many are waiting."""
        request = _Waiting(turns, options, client_has_left, asyncio.get_running_loop().create_future())
        self._queue.put_nowait(request)
        return await request.results

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        # One thread, since the model's own threads use all cores. The event loop stays free to refuse and to report.
        with ThreadPoolExecutor(1, "model") as thread:
            task = asyncio.create_task(self._answer_forever(thread))
            try:
                yield
            finally:
                task.cancel()

    async def _next_batch(self) -> list[_Waiting]:
        batch: list[_Waiting] = []
        while not batch or (len(batch) < self._max_batch and not self._queue.empty()):
            request = await self._queue.get()
            # Under overload, clients give up and ask again. Answering their old requests would keep it overloaded.
            if await request.client_has_left():
                _finish(request, [])
            else:
                batch.append(request)
        return batch

    async def _answer_forever(self, thread: ThreadPoolExecutor) -> None:
        while True:
            batch = await self._next_batch()
            while batch:
                options = batch[0].options
                group = [request for request in batch if request.options == options]
                batch = [request for request in batch if request.options != options]
                found = asyncio.wrap_future(thread.submit(self._rank, [request.turns for request in group], options))
                try:
                    for request, results in zip(group, await found, strict=True):
                        _finish(request, results)
                except Exception as error:  # It fails these requests, and not the server.
                    for request in group:
                        _finish(request, error)


def _finish(request: _Waiting, outcome: list[Result] | Exception) -> None:
    if request.results.done():  # Cancelled by a stop that could wait no longer.
        return
    if isinstance(outcome, Exception):
        request.results.set_exception(outcome)
    else:
        request.results.set_result(outcome)

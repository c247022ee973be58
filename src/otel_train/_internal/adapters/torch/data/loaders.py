"""Passes over a DataLoader: the wait for each batch, and its size."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, dataloader, default_collate

from otel_train._internal.adapters.torch import dynamo, wrapping
from otel_train._internal.adapters.torch.data.orders import FirstBatches, Orders, copy_of
from otel_train._internal.adapters.torch.data.samplers import STOCK_SAMPLERS, SamplerProbe, plain_length
from otel_train._internal.adapters.torch.model.inputs import named_tensors
from otel_train._internal.adapters.torch.optim.hand_updates import HandUpdates
from otel_train._internal.adapters.torch.phase_timer import PhaseTimer
from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core import facts
from otel_train._internal.hardware.loader_workers import loader_workers
from otel_train._internal.hooks.probe import Probe
from otel_train._internal.host.workers.failures import note_timeout, note_workers
from otel_train._internal.runtime import ThreadState, local, runs
from otel_train._internal.schema import features
from otel_train._internal.util import stored

_MAX_AHEAD = 16_384
_note_timeout = dynamo.hidden(note_timeout)


class _Feed:
    """One iteration over a loader. Found by the iterator's id, so that nothing is stored on the iterator."""

    reference: weakref.ref[Any]

    def __init__(self, data: facts.Pass, thread: ThreadState, loader: Any = None) -> None:
        self.data = data
        self.thread = thread
        batched = loader is not None and loader.batch_sampler is not None
        streamed = batched and isinstance(loader.dataset, IterableDataset)
        self.indices: Any = None if loader is None else loader._index_sampler  # until its length has been asked for
        self._batched = batched
        self.sizes: Iterator[int] | None = None  # of the batches to come, where a stock sampler fixes them
        # For a custom sampler: the lengths of its index lists, which are drawn ahead of their batches.
        self.drawn: deque[int | None] | None = None
        if batched and not streamed and type(_single_indices(self.indices)) not in STOCK_SAMPLERS:
            self.drawn = deque(maxlen=_MAX_AHEAD)
        self.streamed_size: int | None = loader.batch_size if streamed else None
        self.stacked = streamed and loader.collate_fn is default_collate
        self.places = itertools.count()
        self.keep: Callable[[tuple[int, object]], None] | None = None  # once `drew` has nothing else to do
        self.is_quick = False  # the hook needs only `sizes`
        self.first_batches: FirstBatches | None = None

    def predict_sizes(self, samplers: SamplerProbe) -> None:
        """Call it after the first batch: only then has the sampler asked the dataset for its length."""
        indices, self.indices = self.indices, None
        sampler = _single_indices(indices)
        self.data.length = length = samplers.length(sampler)
        if length and sampler is not indices:
            full, rest = divmod(length, indices.batch_size)
            last = [rest] if rest and not indices.drop_last else []
            self.data.length = full + len(last)
            if self._batched:
                self.sizes = itertools.chain(itertools.repeat(indices.batch_size, full), last)

    @dynamo.hidden
    def drew(self, indices: Any) -> None:
        if self.drawn is not None:
            self.drawn.append(len(indices) if type(indices) is list else plain_length(indices))
            indices = copy_of(indices)  # a custom sampler may fill the same list again
        if (order := self.data.order) is not None:
            order.latest.append((next(self.places), indices))
            if len(order.first) < facts.OPENING_BATCHES:
                order.first.append(indices)
            elif self.drawn is None:
                self.keep = order.latest.append

    def size_of(self, batch: Any) -> int | None:
        if self.sizes is not None:
            return next(self.sizes, None)
        return self.drawn.popleft() if self.drawn else self._size_of_streamed(batch)

    def _size_of_streamed(self, batch: Any) -> int | None:
        """A stream's last batch may be short, and only the batch itself can tell."""
        if self.streamed_size is None:
            return None
        if not self.stacked and (table := stored.table(batch)) is not None:  # one list for each column
            lengths = {len(column) if type(column) is list else None for column in dict.values(table)}
            if len(lengths) == 1 and (length := lengths.pop()) and length <= self.streamed_size:
                return length
        shape = next((tensor.shape for _, tensor in named_tensors("", batch) if not tensor.is_nested), ())
        if self.stacked and shape:
            return shape[0]
        return self.streamed_size if self.streamed_size in shape[:2] else None


class _Opening(threading.local):
    feed: _Feed | None = None  # workers are given indices before their iterator has been returned


class LoaderProbe(Probe):
    name = "watching data loaders"

    def __init__(self, samplers: SamplerProbe, hand: HandUpdates, timer: PhaseTimer) -> None:
        super().__init__()
        self._samplers = samplers
        self._timer, self._hand = timer, hand
        self._orders = Orders()
        self._feeds: dict[int, _Feed] = {}
        self._opening = _Opening()
        self._numbers = itertools.count()
        self._loaders: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        iterate, advance = DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__
        hand = self._hand
        feeds, opening, timer, is_tracing = self._feeds, self._opening, self._timer, dynamo.is_tracing

        @dynamo.transparent
        @stands_for(iterate)
        def __iter__(loader: Any) -> Any:
            if is_tracing() or not self.on or (thread := local.thread).inside:
                return iterate(loader)
            feed = opening.feed = self._feed(loader, thread)
            try:
                thread.inside = "data"
                iterator = iterate(loader)
            except BaseException as error:
                _note_timeout(error)
                wrapping.passing(error)
                raise
            finally:
                thread.inside, opening.feed = False, None
            if feed is not None:
                self._follow(iterator, feed)
            return iterator

        @dynamo.transparent
        @stands_for(advance)
        def __next__(iterator: Any) -> Any:
            if is_tracing() or not self.on or (thread := local.thread).inside:
                return advance(iterator)
            if hand.weights:
                hand.look()
            if timer.on:
                timer.mark("data")
            start = perf_counter()
            try:
                thread.inside = "data"
                batch = advance(iterator)
            except StopIteration:
                self._end(id(iterator), start, True)
                raise
            except BaseException as error:
                _note_timeout(error)
                wrapping.passing(error)
                raise
            finally:
                thread.inside = False
                if timer.on:
                    timer.mark("other")
            feed = feeds.get(id(iterator))
            if feed is not None and feed.is_quick and feed.sizes and not thread.must_check_in:
                thread.emit.fetch(start, perf_counter(), feed.data, next(feed.sizes, None))
            else:
                self._fetched(thread, iterator, batch, start, perf_counter())
            return batch

        self.replace(DataLoader, "__iter__", __iter__)
        self.replace(dataloader._BaseDataLoaderIter, "__next__", __next__)
        if features.is_available(features.BATCH_INDICES):
            self._watch_draws()

    def _watch_draws(self) -> None:
        draw, feeds, opening = dataloader._BaseDataLoaderIter._next_index, self._feeds, self._opening
        is_tracing = dynamo.is_tracing

        @dynamo.transparent
        @stands_for(draw)
        def _next_index(iterator: Any) -> Any:
            indices = draw(iterator)
            if not is_tracing() and (feed := opening.feed or feeds.get(id(iterator))) is not None:
                if (keep := feed.keep) is not None:
                    keep((next(feed.places), indices))
                elif self.on:
                    feed.drew(indices)
            return indices

        self.replace(dataloader._BaseDataLoaderIter, "_next_index", _next_index)

    @dynamo.hidden
    def _feed(self, loader: Any, thread: ThreadState) -> _Feed | None:
        try:
            number = self._loaders.setdefault(loader, next(self._numbers))
            feed = _Feed(facts.Pass(number, perf_counter()), thread, loader)
            feed.data.order = order = self._orders.of(loader, number)
            feed.first_batches = FirstBatches(order) if order and order.workers_to_compare else None
            return feed
        except Exception as error:
            self.fail(error)
            return None

    @dynamo.hidden
    def _follow(self, iterator: Any, feed: _Feed) -> None:
        if not isinstance(iterator, dataloader._BaseDataLoaderIter):
            return
        key = id(iterator)
        self._end(key, feed.data.start, False)  # persistent workers bring the same iterator back
        feed.data.waited = perf_counter() - feed.data.start
        finalizing = sys.is_finalizing  # by then this module's names may be gone
        feed.reference = weakref.ref(
            iterator, lambda _: None if finalizing() else self._end(key, perf_counter(), False)
        )
        self._feeds[key] = feed
        if workers := stored.attributes(iterator).get("_workers"):
            loader_workers.add(pids := [worker.pid for worker in workers])
            loader_workers.at_work[key] = pids
            note_workers(pids)

    @dynamo.private
    def _fetched(self, thread: ThreadState, iterator: Any, batch: Any, start: float, end: float) -> None:
        try:
            feed = self._feeds.get(id(iterator))
            if feed is None:  # made before our hooks were installed, or by a subclass's own `__iter__`
                feed = _Feed(facts.Pass(next(self._numbers), start), thread)
                self._follow(iterator, feed)
                feed.data.waited = 0.0
            if feed.indices is not None:
                feed.predict_sizes(self._samplers)
            if feed.first_batches is not None and not feed.first_batches.add(batch):
                feed.first_batches = None
            feed.is_quick = feed.first_batches is None
            thread.emit.fetch(start, end, feed.data, feed.size_of(batch))
            if thread is not thread.runs.training_thread and not thread.trains and runs.current.number is not None:
                runs.emit.fetch_elsewhere(feed.data)
            if thread.must_check_in:
                runs.check_in(thread)
        except Exception as error:
            self.fail(error)

    @dynamo.hidden
    def _end(self, key: int, start: float, exhausted: bool) -> None:
        if (feed := self._feeds.pop(key, None)) is not None:
            loader_workers.at_work.pop(key, None)
            end = perf_counter() if exhausted else start
            feed.thread.emit.pass_end(start, end, feed.data, exhausted)


def _single_indices(indices: Any) -> Any:
    return indices.sampler if type(indices) is torch_data.BatchSampler else indices

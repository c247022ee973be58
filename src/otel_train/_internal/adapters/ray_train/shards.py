"""Reports the wait for each batch of a Ray dataset's shard, and the batch's size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from wrapt import register_post_import_hook

from otel_train._internal.compat.wrappers import stands_for
from otel_train._internal.core import facts
from otel_train._internal.hooks import failures
from otel_train._internal.runtime import local, runs
from otel_train._internal.util import stored
from otel_train.adapter import FrameworkProbe

_ARRAY_LIBRARIES = ("torch", "numpy", "pandas", "pyarrow", "tensorflow", "jaxlib")


class ShardProbe(FrameworkProbe):
    name = "watching dataset shards"

    def install(self) -> None:
        register_post_import_hook(self._watch, "ray.data.iterator")

    def _watch(self, module: Any) -> None:
        if (original := getattr(module.DataIterator, "_iter_batches", None)) is None:
            return

        @stands_for(original)
        def _iter_batches(shard: Any, **options: Any) -> Any:
            batches = original(shard, **options)
            if self.on and (size := options.get("batch_size", 256)) and hasattr(batches, "iterator_gen"):
                batches.iterator_gen = functools.partial(_timed, batches.iterator_gen, id(shard), size)
            return batches

        self.replace(module.DataIterator, "_iter_batches", _iter_batches)


def _timed(start_pass: Callable[[], Iterator[Any]], shard: int, batch_size: int) -> Iterator[Any]:
    thread, batches = local.thread, start_pass()
    if thread.inside:  # a DataLoader is reading it, and is timed itself
        yield from batches
        return
    data, exhausted = facts.Pass(shard, start := perf_counter()), False
    try:
        while True:
            thread.inside, start = "data", perf_counter()
            try:
                batch = next(batches, batches)
            finally:
                thread.inside = False
            if exhausted := batch is batches:
                return
            thread.emit.fetch(start, perf_counter(), data, _rows(batch, batch_size))
            if thread.must_check_in:
                runs.check_in(thread)
            yield batch
            del batch
    except BaseException as error:
        failures.passing(error)
        raise
    finally:
        end = perf_counter()
        thread.emit.pass_end(start if exhausted else end, end, data, exhausted)
        getattr(batches, "close", int)()


def _rows(batch: Any, batch_size: int) -> int | None:
    """None unless all its columns agree: a `collate_fn` may have made anything of them."""
    table = stored.table(batch)
    columns = stored.sequence(batch) or [batch] if table is None else dict.values(table)
    arrays = [column for column in columns if type(column).__module__.partition(".")[0] in _ARRAY_LIBRARIES]
    lengths = {shape[0] for column in arrays if (shape := getattr(column, "shape", None))}
    return int(max(lengths)) if len(lengths) == 1 and max(lengths) <= batch_size else None

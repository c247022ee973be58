import itertools
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from support.fake_record import report_of
from support.training import learn
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import otel_train

IDS = torch.tensor([[5, 6, 7, 8, 9, 1, 2, 3], [4, 5, 6, 0, 0, 0, 0, 0]])
MASK = (IDS != 0).long()
LABELS = IDS.masked_fill(torch.arange(8) < 2, -100)


@dataclass
class Batch:
    labels: torch.Tensor
    ids: torch.Tensor
    mask: torch.Tensor


class Embedder(nn.Module):
    def __init__(self, padding_idx=None):
        super().__init__()
        self.words, self.places = nn.Embedding(10, 4, padding_idx), nn.Embedding(10, 4)

    def forward(self, ids, targets=None, **others):
        return self.words(ids).mean()


class ByKeywords(Embedder):
    def forward(self, labels, input_ids, attention_mask, position_ids):
        return self.words(input_ids).mean() + self.places(position_ids).mean()


class ByDataclass(Embedder):
    def forward(self, batch):
        return self.words(batch.ids.t().contiguous()).mean()


class ByDictionary(Embedder):
    def forward(self, batch):
        return self.words(batch["text"]).mean()


class Translator(Embedder):
    def forward(self, source, target):
        return self.words(source).mean() + self.words(target).mean()


class Vision(Embedder):
    def forward(self, image, boxes):
        return (image * self.places(torch.arange(4))).mean()


@pytest.mark.parametrize(
    ("model", "args", "kwargs", "tokens"),
    [
        (Embedder, [IDS, IDS.clone()], {}, 16),
        (lambda: Embedder(padding_idx=0), [IDS], {}, 11),
        (Embedder, [IDS], {"src_key_padding_mask": IDS == 0}, 11),
        (ByKeywords, [], {"labels": LABELS, "input_ids": IDS, "attention_mask": MASK, "position_ids": IDS * 0}, 11),
        (ByDataclass, [Batch(LABELS, IDS, MASK)], {}, 11),
        (ByDictionary, [{"label": LABELS, "text": IDS}], {}, 16),
        (Translator, [IDS, IDS[:, :3]], {}, 22),
        (Vision, [torch.ones(2, 4, 4), IDS], {}, None),
    ],
)
def test_tokens_are_what_feeds_an_embedding_less_its_padding(finish, model, args, kwargs, tokens):
    model = model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        learn(optimizer, model(*args, **kwargs))
    seen = finish()
    assert seen.step_values("training.tokens") == [tokens] * 4
    assert seen.value("training.samples") == 8


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randn(10, 3, 8))


@pytest.mark.parametrize(
    ("loader", "unpack", "sizes"),
    [
        ({"dataset": [{"x": torch.ones(3, 8), "name": "a"}] * 10, "batch_size": 4}, lambda b: b["x"], [4, 4, 2]),
        (
            {"batch_size": 4, "collate_fn": lambda rows: Batch(None, torch.stack(rows, 1), None)},
            lambda b: b.ids,
            [4, 4, 2],
        ),
        ({"batch_size": 4, "collate_fn": torch.cat}, None, [4, 4, 2]),
        ({"batch_size": 4, "drop_last": True}, None, [4, 4]),
        ({"batch_sampler": [[0], [1, 2, 3, 4, 5], [6, 7]], "collate_fn": torch.cat}, None, [1, 5, 2]),
        ({"batch_size": None}, None, [3] * 10),
        ({"dataset": Stream(), "batch_size": 4}, lambda b: b.flatten(0, 1), [4, 4, 2]),
    ],
)
def test_samples_are_the_loaders_whatever_the_batch_looks_like(finish, loader, unpack, sizes):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(**{"dataset": list(torch.randn(10, 3, 8)), **loader}):
        learn(optimizer, model(unpack(batch) if unpack else batch).mean())
    assert finish().step_values("training.samples") == sizes


class Transposing(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.recur = nn.Linear(8, 8), nn.GRU(8, 8)

    def forward(self, x):
        return self.recur(self.project(x).transpose(0, 1))


@pytest.mark.parametrize(
    ("model", "samples"),
    [(lambda: nn.LSTM(8, 8), 3), (lambda: nn.LSTM(8, 8, batch_first=True), 5), (Transposing, None)],
)
def test_with_no_loader_a_layer_says_which_dimension_is_the_batch(finish, model, samples):
    model = model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    learn(optimizer, model(torch.randn(5, 3, 8))[0].mean())
    assert finish().value("training.samples") == samples


class LanguageModel(nn.Module):
    def __init__(self, padding_idx=None):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 4, padding_idx), nn.Linear(4, 10)

    def forward(self, ids, labels=None):
        logits = self.head(self.words(ids))
        return logits if labels is None else nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


PACKED = torch.tensor([[1, 2, 0, 3, 4, 0, 5, 6], [7, 0, 8, 9, 1, 2, 3, 0]])
IGNORED = IDS.masked_fill(IDS == 0, -100)


def shifted(labels):
    return nn.functional.pad(labels[:, 1:], (0, 1), value=-100)


@pytest.mark.parametrize("inside", [True, False], ids=["loss in the model", "loss in the script"])
@pytest.mark.parametrize(
    ("ids", "labels", "padding_idx", "tokens"),
    [
        pytest.param(PACKED, PACKED, 0, 16, id="the padding id parts documents"),
        pytest.param(PACKED, shifted(PACKED), 0, 16, id="packed and shifted"),
        pytest.param(IDS, IGNORED, None, 11, id="ignored tail"),
        pytest.param(IDS, IGNORED, 0, 11, id="ignored tail and a padding id"),
        pytest.param(IDS, shifted(IGNORED), None, 11, id="shifted"),
        pytest.param(IDS, IGNORED.masked_fill(torch.arange(8) < 2, -100), None, 11, id="an ignored prompt"),
        pytest.param(PACKED, IGNORED, None, 11, id="any ids under the tail"),
        pytest.param(PACKED, PACKED.masked_fill(torch.arange(8) % 4 != 1, -100), None, 16, id="masked"),
        pytest.param(IDS.flip(1), IDS.flip(1), 0, 11, id="padded on the left"),
    ],
)
def test_with_no_mask_labels_or_a_filled_end_show_the_padding(finish, inside, ids, labels, padding_idx, tokens):
    model = LanguageModel(padding_idx)
    if not inside and not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        pytest.skip("this PyTorch does not tell whether a saved tensor can be read freely")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(6):
        loss = model(ids, labels) if inside else nn.functional.cross_entropy(model(ids).transpose(1, 2), labels) / 2
        learn(optimizer, loss)
    assert finish().step_values("training.tokens") == [tokens] * 6


def test_labels_that_the_script_offloads_are_left_alone(finish):
    model, unpacked = LanguageModel(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: unpacked.append(each) or each):
        loss = nn.functional.cross_entropy(model(IDS).flatten(0, 1), IGNORED.flatten())
    learn(optimizer, loss)
    assert sum(each.data_ptr() == IGNORED.data_ptr() for each in unpacked) == 1


class OfAList(nn.Linear):
    def forward(self, images=None, batch=None, x=None, edge_index=None):
        first = x if x is not None else (images or batch["rows"])[0]
        return super().forward(first["image"] if isinstance(first, dict) else first)


@pytest.mark.parametrize(
    ("inputs", "samples"),
    [
        ({"images": [torch.ones(3, height, 8) for height in (5, 6, 7, 8)]}, 4),
        ({"images": [{"image": torch.ones(3, 5, 8)}] * 2}, 2),
        ({"images": [torch.ones(6, 3, 5, 8)] * 2}, 6),
        ({"batch": {"rows": [torch.ones(5, 8), torch.ones(7, 8)]}}, None),
        ({"x": torch.ones(30, 8), "edge_index": torch.zeros(2, 50, dtype=torch.long)}, None),
    ],
    ids=["images", "records", "views", "sequences", "nodes"],
)
def test_with_no_loader_an_input_with_no_rows_gives_its_count_or_none(finish, inputs, samples):
    model = OfAList(8, 1)
    learn(torch.optim.SGD(model.parameters(), lr=0.1), model(**inputs).mean())
    assert finish().value("training.samples") == samples


@pytest.mark.parametrize(("pieces", "samples"), [(lambda x: [x[:4]], 12), (lambda x: x.split(4), 48)])
def test_only_the_part_of_a_batch_that_is_trained_on_counts(finish, pieces, samples):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(torch.randn(48, 8), 16):
        for piece in pieces(batch):
            learn(optimizer, model(piece).mean())
    assert finish().value("training.samples") == samples


def test_a_total_that_lacks_some_steps_is_withdrawn(finish, capsys):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for shape in (4, 8), (8,), (4, 8):
        learn(optimizer, model(torch.ones(shape)).mean())
    assert finish().value("training.samples") is None
    assert "withdrawn   samples: some steps' could not be counted" in capsys.readouterr().err


def through_a_queue(loader):
    batches = queue.Queue(1)
    threading.Thread(target=lambda: list(map(batches.put, loader))).start()
    return (batches.get() for _ in loader.dataset[::4])


def through_futures(loader):
    with ThreadPoolExecutor(1) as pool:
        batches = iter(loader)
        yield from (pool.submit(next, batches).result() for _ in loader.dataset[::4])


def slow_loader():
    return DataLoader(torch.randn(80, 8), 4, collate_fn=lambda rows: time.sleep(0.02) or torch.stack(rows))


def beside_a_loader_of_its_own(loader):
    return (batch for batch, _ in zip(through_a_queue(loader), DataLoader(torch.ones(80), 4), strict=True))


def train_on(batches):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        learn(optimizer, model(batch).mean())


def latest_report():
    return report_of(os.environ["OTEL_TRAIN_DIR"])


@pytest.mark.parametrize("prefetched", [through_a_queue, through_futures])
def test_behind_a_prefetch_thread_the_wait_for_data_is_absent_with_the_reason(finish, capsys, prefetched):
    originals = threading.Condition.wait, threading.Condition.notify
    train_on(prefetched(slow_loader()))
    seen = finish()
    assert (threading.Condition.wait, threading.Condition.notify) == originals
    assert seen.value("training.samples") == 80
    assert set(seen.step_values("training.step.time.data")) == {None}
    assert "data" not in seen.by("training.phase.time", "training.phase.name")
    assert "withdrawn   prefetch wait: another thread reads a DataLoader" in capsys.readouterr().err
    report = latest_report()
    assert (list(report["withdrawn"]), report["checks"]["input_bound"]["status"]) == (["prefetch_wait"], "not_checked")


def test_a_quick_loader_beside_a_prefetch_thread_gives_no_all_clear(finish):
    train_on(beside_a_loader_of_its_own(slow_loader()))
    finish()
    report = latest_report()
    assert report["checks"]["input_bound"]["status"] == "not_checked"
    assert not any("Waiting for data takes" in line for line in report["verdict"]["evidence"])


def test_step_iterator_times_the_wait_for_a_prefetch_thread(finish):
    train_on(otel_train.step_iterator(through_a_queue(slow_loader())))
    assert None not in finish().step_values("training.step.time.data")
    report = latest_report()
    assert (report["withdrawn"], report["checks"]["input_bound"]["status"]) == ({}, "found")


def test_a_thread_that_takes_the_training_over_is_no_prefetch_thread(finish):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def epoch():
        for batch in slow_loader():
            learn(optimizer, model(batch).mean())

    for _ in range(2):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(epoch).result()
    assert finish().value("training.steps") == 40
    report = latest_report()
    assert (report["withdrawn"], report["checks"]["input_bound"]["status"]) == ({}, "found")


@pytest.mark.parametrize("way", ["joined", "read ahead"])
def test_two_waiting_batches_and_twice_the_rows_are_counted_once(finish, way):
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        batches = iter(DataLoader(torch.randn(24, 8), 4))
        if way == "joined":
            inputs = map(torch.cat, zip(batches, batches, strict=True))
        else:
            inputs = (batch.repeat(2, 1) for batch, _ in itertools.pairwise(itertools.chain(batches, [None])))
        for x in inputs:
            learn(optimizer, model(x).mean())
    assert finish().value("training.samples") == 48


def test_a_decoders_tokens_are_those_with_a_label(finish):
    class WithDecoder(Embedder):
        def forward(self, input_ids, attention_mask, decoder_input_ids, labels):
            return self.words(input_ids).mean() + self.words(decoder_input_ids).mean()

    model = WithDecoder()
    learn(torch.optim.SGD(model.parameters(), lr=0.1), model(IDS, MASK, IDS.roll(1, 1), IGNORED))
    assert finish().value("training.tokens") == 22


def test_a_frozen_teacher_with_gradients_left_on_brings_no_tokens(finish):
    model, teacher = LanguageModel(), nn.Embedding(10, 10).requires_grad_(False)
    learn(torch.optim.SGD(model.parameters(), lr=0.1), (teacher(PACKED) - model(PACKED)).mean())
    assert finish().value("training.tokens") == 16


def test_a_stream_of_dictionaries_of_lists_gives_their_lengths(finish):
    class OfColumns(nn.Linear):
        def forward(self, batch):
            return super().forward(torch.tensor(batch["x"]))

    model = OfColumns(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(Stream(), 4, collate_fn=lambda rows: {"x": [row.tolist() for row in rows]}):
        learn(optimizer, model(batch).mean())
    assert finish().step_values("training.samples") == [4, 4, 2]

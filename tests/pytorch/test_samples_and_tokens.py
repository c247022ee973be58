from dataclasses import dataclass

import pytest
import torch
from support.training import learn
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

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

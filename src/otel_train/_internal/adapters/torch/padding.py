"""How many positions of a batch of token ids are padding, where no mask says. All tensors are on the host."""

from __future__ import annotations

import torch


class PaddingId:
    """An embedding's `padding_idx`. Packed rows use the same id between documents, and are trained on it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._is_token = self._is_padding = False

    def count(self, ids: torch.Tensor) -> int:
        """It is padding once it has filled a row's end, unless it has ever stood between other tokens."""
        if self._is_token or not (total := int((found := ids == self.number).sum())):
            return 0
        head, tail = _leading(found), _leading(found.flip(1))
        self._is_token = int((head + tail).clamp(max=ids.shape[1]).sum()) < total
        self._is_padding = self._is_padding or int(torch.maximum(head, tail).max()) > 1
        return total if self._is_padding and not self._is_token else 0


def by_labels(ids: torch.Tensor, labels: torch.Tensor, ignore_index: int = -1) -> int:
    """The ignored labels at the end of each row. Any negative one is ignored, too."""
    if not labels.numel() or (ignore_index < 0 and int(labels[:, -1].min()) >= 0):
        return 0
    ignored = (labels < 0) | (labels == ignore_index)
    tail, last = _leading(ignored.flip(1)), ids[:, -1]
    filled = _leading((ignored & (ids == last[:, None])).flip(1))  # with one id
    is_filled = int(filled.max()) > 1
    # A masked language model ignores most labels, and shifted labels have none for a row's last token.
    is_sparse = int((_leading(ignored) + tail).clamp(max=ids.shape[1]).sum()) < int(ignored.sum())
    if is_sparse or (is_filled and int((tail - filled).max()) <= 1):
        return int(filled[last == last[filled.argmax()]].sum()) * is_filled
    return 0 if bool((tail == 1).all()) else int(tail.sum())


def _leading(flags: torch.Tensor) -> torch.Tensor:
    return flags.cumprod(1).sum(1)

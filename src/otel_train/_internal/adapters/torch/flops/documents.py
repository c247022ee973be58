"""Finds the documents of packed rows in an attention mask, with no copy of it and no wait for the device."""

from __future__ import annotations

import torch

_HIDDEN_BELOW = -1e3  # in an additive mask


def could_separate(query: torch.Tensor, key: torch.Tensor, _: torch.Tensor, mask: torch.Tensor) -> bool:
    length = query.shape[-2]
    return length > 1 and key.shape[-2] == length and tuple(mask.shape[-2:]) == (length, length) and mask.numel() > 0


def pairs_kept_apart(mask: torch.Tensor) -> torch.Tensor:
    """How many of the mask's pairs of positions lie in different documents.

    A row is packed if each position sees itself and back to its document's start, and neighbouring documents don't
    see each other. So causal, padding and sliding-window masks keep nothing apart: attention counts in full.
    """
    mask, length = mask.detach(), mask.shape[-1]
    boolean = mask.dtype == torch.bool

    def visible(offset: int) -> torch.Tensor:
        diagonal = mask.diagonal(offset, -2, -1)
        return diagonal if boolean else diagonal > _HIDDEN_BELOW

    positions = torch.arange(1, length, device=mask.device)
    begins = ~(visible(-1) | visible(1))
    starts = (positions * begins).cummax(-1).values
    first_seen = (mask.view(torch.uint8) if boolean else mask).argmax(-1)[..., 1:]
    packed = (first_seen == starts).all(-1) & visible(0).all(-1)
    # Each position is apart from all before its document, and they from it.
    return (2 * starts.sum(-1) * packed).sum()


def pairs_between(query_offsets: torch.Tensor, key_offsets: torch.Tensor, all_pairs: int) -> torch.Tensor:
    """The same for documents that are given by where each begins."""
    return all_pairs - (query_offsets.diff().long() * key_offsets.diff()).sum()

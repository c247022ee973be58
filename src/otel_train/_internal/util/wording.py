"""Numbers as people read them."""

from __future__ import annotations

from decimal import Decimal


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{Decimal(f'{value:.3g}'):f}"


def share(part: float) -> str:
    return "<1%" if part < 0.005 else f"{part:.0%}"


def flop_rate(rate: float) -> str:
    for prefix, scale in ("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6):
        if rate >= scale:
            return f"{number(rate / scale)} {prefix}FLOP/s"
    return f"{number(rate)} FLOP/s"


def size(amount: float) -> str:
    return f"{number(amount / 2**30)} GiB" if amount >= 2**30 else f"{number(amount / 2**20)} MiB"


def exact_size(amount: float) -> str:
    """For what may be far less than a MiB."""
    return size(amount) if amount >= 2**20 else f"{number(amount / 2**10)} KiB"


def money(amount: float, currency: str) -> str:
    return f"{f'{amount:,.2f}' if amount >= 0.1 else number(amount)} {currency}"


def duration(seconds: float) -> str:
    if seconds < 99.95:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def short_duration(seconds: float) -> str:
    """For what may take less than a second."""
    return f"{number(seconds * 1000)} ms" if seconds < 1 else f"{number(seconds)} s"


def value_in_words(value: float) -> str:
    """For a loss or any other logged value."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def sentence(words: str) -> str:
    return words[0].upper() + words[1:]

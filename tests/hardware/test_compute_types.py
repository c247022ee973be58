"""Which of a card's peaks applies. Only the card's properties are stood in for."""

from types import SimpleNamespace

import pytest
import torch

from otel_train._internal.adapters.torch.devices import compute_type, describe
from otel_train._internal.hardware.peaks import peak_flops


@pytest.mark.parametrize(
    ("precision", "dtype", "peak"),
    [("highest", torch.float32, 19.5e12), ("high", torch.float32, 156e12), ("high", torch.bfloat16, 312e12)],
)
def test_an_a100s_peak_follows_tf32_and_the_type_of_the_result(monkeypatch, request, precision, dtype, peak):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    card = SimpleNamespace(name="NVIDIA A100-SXM4-80GB", major=8, uuid="00ab")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    place = torch.device("cuda", 0)
    assert peak_flops(describe([place]).name, compute_type(dtype, place)) == peak

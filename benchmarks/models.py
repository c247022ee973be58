"""Models with the shapes of real ones and a tiny width, so that their arithmetic hides nothing."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

WIDTH = 16  # of the input


class Adapted(nn.Module):
    """A frozen layer under LoRA."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.frozen(x) + self.up(self.down(x))


class Block(nn.Module):
    def __init__(self, lora: bool) -> None:
        super().__init__()
        self.first, self.second, self.key, self.out = nn.LayerNorm(4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
        self.requires_grad_(not lora)
        self.query, self.value = ((Adapted if lora else nn.Linear)(4, 4) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.first(x)
        x = x + self.out(
            functional.scaled_dot_product_attention(self.query(normed), self.key(normed), self.value(normed))
        )
        return x + self.mlp(self.second(x))


class Bottleneck(nn.Module):
    def __init__(self, projects: bool) -> None:
        super().__init__()

        def convolution(inputs: int, outputs: int, size: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)]

        self.body = nn.Sequential(
            *convolution(4, 1, 1), nn.ReLU(), *convolution(1, 1, 3), nn.ReLU(), *convolution(1, 4, 1)
        )
        self.shortcut = nn.Sequential(*convolution(4, 4, 1) * projects)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))


def frozen(layers: int) -> nn.Module:
    body = nn.Sequential(nn.Linear(WIDTH, 2), *(nn.Linear(2, 2) for _ in range(layers - 1)))
    return nn.Sequential(body.requires_grad_(False), nn.Linear(2, 1))


def transformer(lora: bool) -> nn.Module:
    blocks = (Block(lora) for _ in range(48))
    return nn.Sequential(nn.Unflatten(1, (4, 4)), *blocks, nn.Flatten(), nn.Linear(WIDTH, 1))


def resnet() -> nn.Module:
    blocks = (Bottleneck(projects=not at) for stage in (3, 4, 6, 3) for at in range(stage))
    stem = nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 4, 7, padding=3), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*stem, *blocks, nn.Flatten(), nn.Linear(WIDTH, 1))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": mlp,
    "frozen-5": lambda: frozen(5),
    "frozen-600": lambda: frozen(600),
    "frozen-2000": lambda: frozen(2000),
    "transformer": lambda: transformer(lora=False),
    "lora": lambda: transformer(lora=True),
    "resnet-50": resnet,
}

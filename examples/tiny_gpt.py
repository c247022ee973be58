"""Train a small character-level GPT on Python's language reference, which ships with the interpreter."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

CONTEXT, WIDTH, HEADS, LAYERS = 64, 96, 4, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.characters, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, ids):
        positions = torch.arange(ids.shape[1], device=ids.device)
        return self.head(self.blocks(self.characters(ids) + self.positions(positions)))


def loss_on(model, windows):
    return functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--characters", type=int, default=400_000, help="how much of the text to use")
    parser.add_argument("--lr", type=float, default=8e-3, help="the schedule's peak")
    parser.add_argument("--out", type=Path, help="a folder for the checkpoints and TensorBoard's log")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())[: options.characters]
    index = {character: number for number, character in enumerate(sorted(set(text)))}
    windows = torch.tensor([index[character] for character in text]).unfold(0, CONTEXT + 1, CONTEXT)
    held_out = len(windows) // 20
    training = DataLoader(TensorDataset(windows[held_out:]), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset(windows[:held_out]), batch_size=64)

    model = GPT(len(index)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, total_steps=options.epochs * len(training))

    if options.out:
        from torch.utils.tensorboard import SummaryWriter

        board = SummaryWriter(options.out)

    with tempfile.TemporaryDirectory() as scratch:
        for epoch in range(1, options.epochs + 1):
            model.train()
            for (batch,) in training:
                loss = loss_on(model, batch.to(device))
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()

            model.eval()
            with torch.no_grad():
                total = sum(loss_on(model, batch.to(device)).item() * len(batch) for (batch,) in validation)
            if options.out:
                board.add_scalar("val/loss", total / held_out, epoch)
            torch.save(model.state_dict(), Path(options.out or scratch) / f"epoch-{epoch}.pt")
            print(f"epoch {epoch}: training loss {loss.item():.3f}, validation loss {total / held_out:.3f}", flush=True)


if __name__ == "__main__":
    main()

"""Training loops in the shapes of well-known ones, whose length only their options tell.

Each prints its own count of steps. WORK is the seconds that a step sleeps.
"""

import textwrap

_SET_UP = """
import argparse, dataclasses, os, time, torch
from torch import nn
from torch.utils.data import DataLoader

taken = []
def loss_of(model, x):
    time.sleep(float(os.environ.get("WORK", 0)))
    return model(x).square().mean()
def update(optimizer):
    optimizer.step(), optimizer.zero_grad(), taken.append(None)
def parsed(**defaults):
    parser = argparse.ArgumentParser()
    for name, value in defaults.items():
        value, help = value if type(value) is tuple else (value, None)
        parser.add_argument("--" + name.replace("_", "-"), default=value, help=help)
    return parser.parse_args()
def made(kind=torch.optim.SGD):
    model = nn.Linear(4, 4)
    return model, kind(model.parameters(), lr=0.01)
X = torch.ones(8, 4)
loader = DataLoader(torch.ones(400, 4), batch_size=8)
"""
_PPO = """
    model, optimizer = made()
    global_step = 0
    for iteration in range(args.total_timesteps // (args.num_envs * args.num_steps)):
        for step in range(args.num_steps):
            global_step += args.num_envs
            with torch.no_grad():
                loss_of(model, X[: args.num_envs])
        for epoch in range(args.update_epochs):
            for _ in range(args.num_minibatches):
                loss_of(model, X).backward()
                update(optimizer)
"""
_PPO_OPTIONS = "total_timesteps=1000, num_envs=4, num_steps=8, update_epochs=2, num_minibatches=4"

# By name: the option that gives the plan, and the script.
LOOPS = {
    "nanoGPT": (
        "max_iters",
        """
        max_iters, lr_decay_iters, eval_iters, eval_interval, gradient_accumulation_steps = 250, 600, 2, 25, 2
        model, optimizer = made(torch.optim.AdamW)
        iter_num = 0
        while True:
            if iter_num % eval_interval == 0:
                model.eval()
                with torch.no_grad():
                    [loss_of(model, X) for _ in range(eval_iters)]
                model.train()
            for micro_step in range(gradient_accumulation_steps):
                loss_of(model, X).backward()
            update(optimizer)
            iter_num += 1
            if iter_num > max_iters:
                break
        """,
    ),
    "MNIST": (
        "epochs",
        """
        def main():
            args, (model, optimizer) = parsed(epochs=10, log_interval=10), made()
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            for epoch in range(1, args.epochs + 1):
                model.train()
                for x in loader:
                    loss_of(model, x).backward()
                    update(optimizer)
                model.eval()
                with torch.no_grad():
                    [loss_of(model, x) for x in DataLoader(X, batch_size=1)]
                schedule.step()
        main()
        """,
    ),
    "timm": (
        "epochs",
        """
        def main():
            others = {f"option_{number}": number for number in range(150)}
            args = parsed(**others, epochs=10, warmup_epochs=5, cooldown_epochs=0, start_epoch=None, resume="")
            model, optimizer = made()
            for epoch in range(args.epochs):
                for at, x in enumerate(loader, 1):
                    loss_of(model, x).backward()
                    if at % 4 == 0 or at == len(loader):
                        update(optimizer)
        main()
        """,
    ),
    "DCGAN": (
        "niter",
        """
        opt = parsed(niter=(5, "number of epochs to train for"))
        (generator, for_generator), (critic, for_critic) = made(), made()
        for epoch in range(opt.niter):
            for i, x in enumerate(loader):
                fake = generator(X)
                loss_of(critic, x).backward(), critic(fake.detach()).mean().backward()
                for_critic.step()
                loss_of(critic, fake).backward()
                update(for_generator)
        """,
    ),
    "PPO": (
        "total_timesteps",
        f"args = dataclasses.make_dataclass('Args', list(given := dict({_PPO_OPTIONS})))(**given)"
        + textwrap.dedent(_PPO),
    ),
    "PPO in a function": ("total_timesteps", f"def main(args):{_PPO}main(parsed({_PPO_OPTIONS}))"),
    "DQN": (
        "total_timesteps",
        """
        args, (model, optimizer) = parsed(total_timesteps=1600, warm_up=100, every=4), made()
        for global_step in range(args.total_timesteps):
            with torch.no_grad():
                model(X[:1])
            if global_step > args.warm_up and global_step % args.every == 0:
                loss_of(model, X).backward()
                update(optimizer)
        """,
    ),
}


def script(loop):
    return f"{_SET_UP}{textwrap.dedent(loop)}\nprint(len(taken))\n"

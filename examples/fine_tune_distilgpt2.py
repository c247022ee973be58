"""Fine-tunes distilgpt2 on the docstrings of Python's standard library. Downloads the model (350 MB) once."""

import argparse
import collections
import inspect
import itertools
import os
import statistics
import tempfile

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
steps = parser.parse_args().steps

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
members = [
    member for module in (collections, itertools, os, statistics) for _, member in inspect.getmembers(module, callable)
]
texts = sorted({text for text in map(inspect.getdoc, members) if text})
rows = [tokenizer(text, truncation=True, max_length=64) for text in texts]

with tempfile.TemporaryDirectory() as folder:
    Trainer(
        AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=4, eval_strategy="steps", eval_steps=15, report_to=[]
        ),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
    ).train()

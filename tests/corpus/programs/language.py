"""A tokenizer, texts and tiny models that need no download."""

import random

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{number}" for number in range(28)]
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
ARGUMENTS = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "logging_steps": 1,
    "save_strategy": "no",
    "per_device_train_batch_size": 4,
    "num_train_epochs": 2,
}


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", "<mask>", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "unk", "mask")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=64, **special)


def texts(count=24):
    return [" " + " ".join(random.choices(WORDS, k=random.randint(3, 9))) for _ in range(count)]


def llama(count, kind=transformers.LlamaForCausalLM, **more):
    config = transformers.LlamaConfig(**SIZES, pad_token_id=0, eos_token_id=1, bos_token_id=None, **more)
    kind(config).save_pretrained("base")
    count.figures.update(saves=1)
    return kind.from_pretrained("base")


def train(trainer, count, parameters):
    """Counts what any subclass of Transformers' Trainer can tell itself."""
    count.leave_out(trainer, "evaluate", "evaluations")
    count.leave_out(trainer, "_save_checkpoint", "saves")
    trainer.train()
    count.set(steps=trainer.state.global_step, parameters=parameters)
    count.set(loss=[entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1])
    return trainer.model

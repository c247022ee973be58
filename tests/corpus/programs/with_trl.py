import trl
from counting import run, size_of
from datasets import Dataset
from language import ARGUMENTS, llama, texts, tokenizer, train
from peft import LoraConfig
from transformers import LlamaForSequenceClassification
from trl.kernels import ChunkedLogProbFunction

LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
OPTIONS = {**ARGUMENTS, "gradient_checkpointing": False}  # the count would take in what it computes again


def counted(trainer, count, rows_in_a_sample=1):
    def amounts(input_ids, attention_mask=None, **_):
        tokens = input_ids.numel() if attention_mask is None else attention_mask.sum()
        return {"samples": len(input_ids) // rows_in_a_sample, "tokens": tokens}

    def less_the_recomputed_logits(backward, context, *gradients):
        hidden, weight = context.saved_tensors[:2]
        count.figures["flops"] -= 2 * len(hidden) * weight.numel()
        return backward(context, *gradients)

    count.trained_on(trainer.model, amounts)
    count.wrap(ChunkedLogProbFunction, "backward", less_the_recomputed_logits)
    return train(trainer, count, size_of(trainer.model))


def sft(count):
    options = {**OPTIONS, "gradient_accumulation_steps": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
    data = Dataset.from_dict({"prompt": texts(28), "completion": texts(28)})
    trainer = trl.SFTTrainer(
        llama(count),
        trl.SFTConfig(**options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        peft_config=LoraConfig(**LORA),
    )
    return counted(trainer, count)


def sft_packed(count):
    config, data = (
        trl.SFTConfig(**OPTIONS, packing=True, packing_strategy="wrapped", max_length=16),
        {"text": texts(60)},
    )
    trainer = trl.SFTTrainer(llama(count), config, train_dataset=Dataset.from_dict(data), processing_class=tokenizer())
    return counted(trainer, count)


def preferences():
    return Dataset.from_dict({"prompt": texts(), "chosen": texts(), "rejected": texts()})


def dpo(count):
    options = {"train_dataset": preferences(), "processing_class": tokenizer(), "peft_config": LoraConfig(**LORA)}
    return counted(trl.DPOTrainer(llama(count), args=trl.DPOConfig(**OPTIONS), **options), count, rows_in_a_sample=2)


def reward(count):
    model, options = llama(count, LlamaForSequenceClassification, num_labels=1), {"processing_class": tokenizer()}
    trainer = trl.RewardTrainer(model, trl.RewardConfig(**OPTIONS), train_dataset=preferences(), **options)
    return counted(trainer, count, rows_in_a_sample=2)


def online(kind, config, count):
    def completions_and_their_lengths(completion_ids, **_):
        count.figures["generated_tokens"] += sum(map(len, completion_ids))
        return [float(len(each)) for each in completion_ids]

    options = {**OPTIONS, "num_train_epochs": 1, "gradient_accumulation_steps": 4}
    trainer = kind(
        llama(count),
        completions_and_their_lengths,
        config(**options, num_generations=4, max_completion_length=8, beta=0.04),
        Dataset.from_dict({"prompt": texts()}),
        processing_class=tokenizer(),
        peft_config=LoraConfig(**LORA),
    )
    count.leave_out(trainer, "_generate_and_score_completions")
    return counted(trainer, count)


def grpo(count):
    return online(trl.GRPOTrainer, trl.GRPOConfig, count)


def rloo(count):
    return online(trl.RLOOTrainer, trl.RLOOConfig, count)


run(globals())

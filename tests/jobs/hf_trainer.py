"""Trains a small GPT-2 on random tokens with Hugging Face's Trainer, evaluating after each epoch."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

VOCABULARY = 8192
LENGTH = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--eval-batch-factor", type=int, default=1, help="evaluation batch / training batch")
parser.add_argument("--accumulate", type=int, default=1, help="batches for each optimizer step")
parser.add_argument("--samples", type=int, default=64, help="in each of the two data sets")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--out", default="runs")
args = parser.parse_args()


class Texts(torch.utils.data.Dataset):
    def __len__(self):
        return args.samples

    def __getitem__(self, index):
        tokens = torch.randint(VOCABULARY, (LENGTH,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


config = GPT2Config(
    vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=256, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
)
trainer = Trainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments(
        output_dir=args.out,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size * args.eval_batch_factor,
        gradient_accumulation_steps=args.accumulate,
        num_train_epochs=args.epochs,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        logging_steps=2,
        fp16=True,
        report_to=[],
    ),
    train_dataset=Texts(),
    eval_dataset=Texts(),
)
trainer.train()
print(f"allocated={torch.cuda.max_memory_allocated()} reserved={torch.cuda.max_memory_reserved()}")

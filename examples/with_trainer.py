"""Finds the micro-batch and accumulation for Hugging Face's Trainer, then trains with them."""

import memfit
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

LONGEST = 128
model = GPT2LMHeadModel(GPT2Config(n_positions=LONGEST, n_embd=64, n_layer=2, n_head=2)).cuda()
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50257, (48, LONGEST))]
optimizer = torch.optim.AdamW(model.parameters())


def step(batch_size: int) -> None:
    tokens = torch.zeros(batch_size, LONGEST, dtype=torch.long, device="cuda")
    model.train()(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


plan = memfit.find_batch_size(step, restore=[model, optimizer], effective_batch_size=24)

arguments = TrainingArguments(
    "runs",
    per_device_train_batch_size=plan.batch_size,
    gradient_accumulation_steps=plan.accumulation_steps,
    num_train_epochs=1,
    save_strategy="no",
    report_to=[],
)
Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()
print(f"trained with batch size {plan.batch_size}")

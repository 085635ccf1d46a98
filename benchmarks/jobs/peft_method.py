"""Trains Llama 3.2 3B for some steps: `peft_method.py METHOD [SETTING=JSON...]`. Prints the peaks."""

import json
import sys

import peft
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

method, *words = sys.argv[1:]
settings = {name: json.loads(value) for name, value in (word.split("=") for word in words)}
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=3072,
    intermediate_size=8192,
    num_hidden_layers=28,
    num_attention_heads=24,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
if method != "FULL":
    adapters = peft.get_peft_config({"peft_type": method, "task_type": "CAUSAL_LM", **settings})
    model = peft.get_peft_model(model, adapters)
optimizer = torch.optim.AdamW(model.parameters())
model.train()
# The source sorts each run of batches from long to short, and empties the cache after it.
for length in (768, 512, 256, 128) * 2:
    tokens = torch.ones(4, length, dtype=torch.long, device="cuda")
    mask = (torch.arange(length) < length - torch.arange(4)[:, None]).long().cuda()
    optimizer.zero_grad()
    outputs = model(input_ids=tokens, attention_mask=mask, labels=tokens)
    outputs.loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if length == 128:
        torch.cuda.empty_cache()
print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

"""One AdamW step of Qwen3.5-0.8B with random weights: the work behind FakeGPU's Blackwell tables."""

import argparse
import sys

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard, wrap

# Transformers would import the tests' own, which is too new for it. The measured runs had none.
sys.modules["kernels"] = None
import peft  # noqa: E402
import transformers as hf  # noqa: E402

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("length", type=int)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--checkpoint", action="store_true")
parser.add_argument("--shard", choices=["fsdp", "fsdp2"])
args = parser.parse_args()

if args.shard:
    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl")
config = hf.Qwen3_5TextConfig(
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=24,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
    use_cache=False,
)
with torch.device("cuda"):
    model = hf.Qwen3_5ForCausalLM._from_config(config, dtype=torch.bfloat16)
layers = list(model.model.layers)
if args.lora:
    lora = peft.LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(model, lora)
if args.checkpoint:
    model.gradient_checkpointing_enable({"use_reentrant": False})
    if args.lora:
        model.enable_input_require_grads()
model.train()
if args.shard == "fsdp":
    policy = wrap.ModuleWrapPolicy({type(layers[0])})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0, backward_prefetch=None)
if args.shard == "fsdp2":
    for part in (*layers, model):
        fully_shard(part, reshard_after_forward=True)

tokens = torch.randint(100, config.vocab_size, (1, args.length))
labels = tokens.clone()
labels[:, : args.length // 2] = -100
places = torch.arange(args.length).repeat(3, 1, 1)
optimizer = torch.optim.AdamW(
    [weight for weight in model.parameters() if weight.requires_grad], foreach=False
)
batch = {"input_ids": tokens.cuda(), "labels": labels.cuda(), "position_ids": places.cuda()}
# The published peaks leave out loading.
torch.cuda.reset_peak_memory_stats()
output = model(**batch, use_cache=False)
output.loss.backward()
optimizer.step()
print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

"""Greedy fp16 generation with a random GPT-2: the work behind CloudGPUFit-VRAM's decoder rows."""

import argparse
import re
import sys

import torch

# Transformers would import the tests' own, which is too new for it. The measured runs had none.
sys.modules["kernels"] = None
import transformers as hf  # noqa: E402

SHAPES = {"gpt2": (12, 768, 12), "gpt2-medium": (24, 1024, 16), "gpt2-xl": (48, 1600, 25)}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=SHAPES)
for name in ("batch_size", "prompt_tokens", "new_tokens"):
    parser.add_argument(name, type=int)
args = parser.parse_args()

layers, width, heads = SHAPES[args.model]
with torch.device("meta"):
    config = hf.GPT2Config(n_layer=layers, n_embd=width, n_head=heads)
    model = hf.GPT2LMHeadModel._from_config(config, torch_dtype=torch.half).eval()
# from_pretrained first reserves one block for all the weights.
torch.empty(sum(weight.numel() for weight in model.parameters()), dtype=torch.half, device="cuda")
model.lm_head.weight = None
model.to_empty(device="cuda")
model.tie_weights()

prompts = torch.randint(50000, (args.batch_size, args.prompt_tokens))
lengths = {"min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens, "pad_token_id": 50256}
for call in (1, 2):
    # The published peaks leave out the warm-up.
    torch.cuda.reset_peak_memory_stats()
    try:
        with torch.inference_mode():
            model.generate(
                prompts.cuda(), attention_mask=torch.ones_like(prompts).cuda(), do_sample=False, **lengths
            )
    except torch.OutOfMemoryError as error:
        print(
            f"fails in call {call}, asking",
            re.findall(r"allocate ([\d.]+ .iB)", str(error))[0].replace(".00", ""),
        )
        break
else:
    print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

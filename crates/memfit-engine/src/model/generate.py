"""Generates text with a language model, in 16 bits.

    python generate.py --batch-size 4 --prompt "Once upon a time"

With no prompt it takes random tokens, which fill nearly all of the length. That needs the most memory:

    memfit fit --gpu CARD --no-weights -- python generate.py --batch-size {batch}
"""

import argparse
import sys

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 1024

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=MODEL)
parser.add_argument("--length", type=int, default=LENGTH, help="tokens of the prompt and the answer together")
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--prompt")
parser.add_argument("--task", choices=["generate"])
args = parser.parse_args()

config = AutoConfig.from_pretrained(args.model)
if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and hasattr(config, "text_config"):
    loader = AutoModelForImageTextToText
elif type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and all(
    name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or []
):
    loader = AutoModelForCausalLM
else:
    sys.exit(f"Not supported: this is a {config.model_type} model, and no causal language model.")
text_config = config.get_text_config()
if args.length > (longest := getattr(text_config, "max_position_embeddings", None) or args.length):
    sys.exit(f"Not supported: the model takes at most {longest} tokens, so lower --length.")
has_bf16 = torch.cuda.get_device_capability()[0] >= 8
dtype = torch.bfloat16 if has_bf16 else torch.float16

device_map = "auto" if torch.cuda.device_count() > 1 else "cuda"
model = loader.from_pretrained(args.model, dtype=dtype, device_map=device_map, use_kernels=False)

if args.prompt:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = tokenizer([args.prompt] * args.batch_size, return_tensors="pt").input_ids
else:
    prompts = torch.randint(min(1000, text_config.vocab_size), (args.batch_size, args.length - 4))
prompts = prompts.to(model.device)
new_tokens = args.length - prompts.shape[1]
tokens = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new_tokens)
if args.prompt:
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n\n")

"""Fine-tunes a language model on a file of text, with LoRA, with QLoRA, or in full.

    python finetune.py --batch-size 4 --data texts.txt
    torchrun --nproc-per-node 8 finetune.py --batch-size 4 --data texts.txt    # sharded over eight cards

With no data it makes two steps on random tokens, which need the same memory:

    memfit fit --gpu CARD --no-weights -- python finetune.py --batch-size {batch}
"""

import argparse
import os
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 1024
TASK = "lora"
ACCUMULATION = 2  # Any count above 1 needs the same memory.

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=MODEL)
parser.add_argument("--length", type=int, default=LENGTH, help="tokens in each sample")
parser.add_argument("--task", default=TASK, choices=["lora", "qlora", "full"])
parser.add_argument("--batch-size", type=int, default=1, help="on each card")
parser.add_argument("--data", type=Path, help="a file of text, which is cut into samples")
parser.add_argument("--output", default="finetuned")
args = parser.parse_args()
cards = int(os.environ.get("WORLD_SIZE", "1"))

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

four_bits = BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype=dtype,
    bnb_4bit_quant_storage=dtype,
)
torch.cuda.set_device(card := int(os.environ.get("LOCAL_RANK", "0")))
model = loader.from_pretrained(
    args.model,
    # Weights that train cannot be fp16.
    dtype=torch.float32 if args.task == "full" and not has_bf16 else dtype,
    quantization_config=four_bits if args.task == "qlora" else None,
    # On several cards, Trainer shards the weights on their way there.
    device_map=card if cards == 1 or args.task == "qlora" else None,
    use_kernels=False,
)
if args.task != "full":
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))

if args.data:
    text = args.data.read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
else:
    count = 2 * ACCUMULATION * args.batch_size * cards * args.length
    tokens = torch.randint(min(1000, text_config.vocab_size), (count,))
samples = [{"input_ids": it, "labels": it} for it in tokens.split(args.length) if len(it) == args.length]

settings = TrainingArguments(
    args.output,
    per_device_train_batch_size=args.batch_size,
    gradient_accumulation_steps=ACCUMULATION,
    num_train_epochs=1,
    learning_rate=2e-5 if args.task == "full" else 2e-4,
    bf16=has_bf16,
    fp16=not has_bf16,
    activation_checkpointing=True,
    fsdp=cards > 1 or None,
    # Otherwise each card would hold whole gradients while it accumulates.
    accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": True}},
    remove_unused_columns=False,
    save_strategy="no",
    report_to="none",
)
trainer = Trainer(model, settings, train_dataset=samples)
trainer.train()
if args.data:
    trainer.save_model()

"""Fine-tunes or samples a Llama, on one card or under torchrun, in the ways that large models are used."""

import argparse
import functools
import json
import math
import os
import struct
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

SIZES = {
    "small": (512, 2048, 4, 8, 8),
    "1b": (2048, 5632, 22, 32, 4),
    "7b": (4096, 11008, 32, 32, 32),
    "70b": (8192, 28672, 80, 64, 8),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", choices=SIZES, default="small")
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--length", type=int, default=512)
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--wrap", choices=["ddp", "fsdp", "fsdp2"])
parser.add_argument("--build", choices=["cpu", "meta"], default="cpu")
parser.add_argument("--pretrained", type=Path, help="load from this folder, written first if it is missing")
parser.add_argument("--adapter", choices=["lora", "qlora"])
parser.add_argument("--generate", type=int, help="sample this many tokens instead of training")
parser.add_argument("--device", default="cuda")
args = parser.parse_args()

names = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
config = LlamaConfig(**dict(zip(names, SIZES[args.size])), use_cache=bool(args.generate))


def write_checkpoint(folder):
    """Float16 weights, all zero, in a sparse file."""
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, weight in weights.items():
        start, end = end, end + 2 * math.prod(weight.shape)
        header[name] = {"dtype": "F16", "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    config.save_pretrained(folder)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def build():
    if args.pretrained is None:
        with torch.device(args.build):
            return AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    if not args.pretrained.exists():
        write_checkpoint(args.pretrained)
    options = {}
    if args.adapter == "qlora":
        from transformers import BitsAndBytesConfig

        four_bits = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
        options = {"quantization_config": four_bits, "device_map": {"": 0}}
    return AutoModelForCausalLM.from_pretrained(args.pretrained, dtype=torch.bfloat16, **options)


def wrap(model):
    if args.wrap == "fsdp2":
        from torch.distributed._composable.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(args.device, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model.to_empty(device=args.device) if args.build == "meta" else model
    if args.wrap == "fsdp":
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

        policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={LlamaDecoderLayer})
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.cuda.current_device())
    model.to(args.device)
    return torch.nn.parallel.DistributedDataParallel(model) if args.wrap == "ddp" else model


def local_bytes(tensors):
    shards = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors)
    return sum(shard.nbytes for shard in shards)


if args.wrap:
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
model = build()
if args.adapter:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
facts = {"parameter_count": sum(weight.numel() for weight in model.parameters())}
model = wrap(model)


def draw():
    return torch.randint(config.vocab_size, (args.batch_size, args.length), device=args.device)


if args.generate:
    facts["length"] = model.eval().generate(draw(), max_new_tokens=args.generate).shape[1]
else:
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    for _ in range(args.steps):
        optimizer.zero_grad()
        tokens = draw()
        loss = model(input_ids=tokens, labels=tokens).loss
        assert torch.isfinite(loss)
        loss.backward()
        optimizer.step()
    facts["parameters"] = local_bytes(model.parameters())
    facts["gradients"] = local_bytes(weight.grad for weight in trained)
    facts["optimizer"] = local_bytes(value for state in optimizer.state.values() for value in state.values())

status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
facts["host_peak_bytes"] = int(status["VmHWM"].split()[0]) << 10
if not args.wrap or dist.get_rank() == 0:
    print(json.dumps(facts))
if args.wrap:
    dist.destroy_process_group()

"""Llama 3.1 8B under FSDP2, with every second product kept: the work behind torchtitan's H100 tables."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

WIDTH, INNER, KEY_WIDTH, HEAD, WORDS, LAYERS = 4096, 14336, 1024, 128, 128256, 32


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rotated(heads: Tensor, angles: Tensor) -> Tensor:
    pairs = torch.view_as_real(torch.view_as_complex(heads.float().unflatten(-1, (-1, 2))) * angles)
    return pairs.flatten(3).to(heads.dtype)


def repeated(heads: Tensor) -> Tensor:
    return heads[:, :, :, None].expand(-1, -1, -1, WIDTH // KEY_WIDTH, -1).flatten(2, 3).transpose(1, 2)


def keeping_every_second_product() -> Any:
    turns = {is_recompute: itertools.cycle([True, False]) for is_recompute in (False, True)}

    def keeps(context: Any, operator: Any, *_: Any, **__: Any) -> bool:
        is_product = operator is torch.ops.aten.mm.default
        return next(turns[context.is_recompute]) if is_product else "scaled_dot_product" in str(operator)

    return create_selective_checkpoint_contexts(keeps)


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, states: Tensor) -> Tensor:
        wide = states.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).to(states.dtype) * self.gain


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (linear(WIDTH, size) for size in (WIDTH, KEY_WIDTH, KEY_WIDTH))
        self.out = linear(WIDTH, WIDTH)
        self.gate, self.down, self.up = linear(WIDTH, INNER), linear(INNER, WIDTH), linear(WIDTH, INNER)
        self.first, self.second = Norm(), Norm()

    def attend(self, states: Tensor, angles: Tensor) -> Tensor:
        query, key, value = (
            part(states).unflatten(-1, (-1, HEAD)) for part in (self.query, self.key, self.value)
        )
        mixed = scaled_dot_product_attention(
            rotated(query, angles).transpose(1, 2),
            repeated(rotated(key, angles)),
            repeated(value),
            is_causal=True,
        )
        return self.out(mixed.transpose(1, 2).flatten(2))

    def work(self, states: Tensor, angles: Tensor) -> Tensor:
        states = states + self.attend(self.first(states), angles)
        normed = self.second(states)
        return states + self.down(silu(self.gate(normed)) * self.up(normed))

    def forward(self, states: Tensor, angles: Tensor) -> Tensor:
        options = {"use_reentrant": False, "preserve_rng_state": False}
        return checkpoint(self.work, states, angles, context_fn=keeping_every_second_product, **options)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm, self.head = Norm(), linear(WIDTH, WORDS)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embed(tokens)
        for block in self.blocks:
            states = block(states, ANGLES)
        return self.head(self.norm(states))


batch_size, length = map(int, sys.argv[1:])
torch.cuda.set_device(0)
torch.distributed.init_process_group("nccl")
with torch.device("meta"):
    model = Llama()
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
for block in model.blocks:
    fully_shard(block, mp_policy=policy, reshard_after_forward=block is not model.blocks[-1])
fully_shard(model, mp_policy=policy)
model.to_empty(device="cuda")
ANGLES = torch.empty(1, length, 1, HEAD // 2, dtype=torch.complex64, device="cuda")
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
for _ in range(3):
    tokens = torch.randint(WORDS, (batch_size, length)).cuda()
    optimizer.zero_grad()
    logits = model(tokens)
    loss = cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())
    del logits
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())

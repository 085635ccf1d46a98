"""Apex's fused norms and optimizers. An update works in place, so only its state takes memory."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from . import norms

__all__ = [
    "FusedAdam",
    "FusedLAMB",
    "FusedLayerNorm",
    "FusedRMSNorm",
    "FusedSGD",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
]


def _normalize(
    x: Tensor, weight: Any, bias: Any, shape: Any, is_rms: bool, keeps_output: bool, is_mixed: bool = False
) -> Any:
    # Under autocast PyTorch's own norms work in fp32, and these do not.
    if torch.is_autocast_enabled():
        dtype = torch.get_autocast_dtype("cuda")
        x, (weight, bias) = x.to(dtype), [it if it is None else it.to(dtype) for it in (weight, bias)]
    options = norms.Options(
        is_rms, weight.dtype if is_mixed else x.dtype, keeps_output=keeps_output, is_triton=False
    )
    return norms.normalize(x.contiguous().view(-1, math.prod(shape)), weight, bias, None, options)[0].view(
        x.shape
    )


def fused_layer_norm_affine(
    input: Tensor,
    weight: Any,
    bias: Any,
    normalized_shape: Any,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Any:
    return _normalize(input, weight, bias, normalized_shape, False, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor, weight: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> Any:
    return _normalize(input, weight, None, normalized_shape, True, memory_efficient)


def fused_rms_norm(
    input: Tensor, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> Any:
    return _normalize(input, None, None, normalized_shape, True, memory_efficient)


class FusedLayerNorm(torch.nn.Module):
    _is_rms = _is_mixed = False

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        shape = torch.Size([normalized_shape] if isinstance(normalized_shape, int) else normalized_shape)
        self.normalized_shape, self.eps = shape, eps
        self.elementwise_affine, self.memory_efficient = elementwise_affine, memory_efficient
        self.weight = torch.nn.Parameter(torch.ones(shape)) if elementwise_affine else None
        if not self._is_rms:
            self.bias = torch.nn.Parameter(torch.zeros(shape)) if elementwise_affine else None

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            torch.nn.init.constant_(parameter, name == "weight")

    def forward(self, input: Tensor) -> Any:
        shape, bias = self.normalized_shape, None if self._is_rms else self.bias
        if input.is_cuda and not torch.compiler.is_compiling():
            return _normalize(
                input, self.weight, bias, shape, self._is_rms, self.memory_efficient, self._is_mixed
            )
        if self._is_rms:
            return torch.nn.functional.rms_norm(input, list(shape), self.weight, self.eps)
        return torch.nn.functional.layer_norm(input, shape, self.weight, bias, self.eps)


class FusedRMSNorm(FusedLayerNorm):
    _is_rms = True


class MixedFusedLayerNorm(FusedLayerNorm):
    _is_mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    _is_mixed = True


class _Optimizer(torch.optim.Optimizer):
    _state_dtype: torch.dtype | None = None

    def __init__(self, params: Any, defaults: dict[str, Any], set_grad_none: bool) -> None:
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _state_names(self, group: dict[str, Any]) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for weight in group["params"]:
                if weight.grad is not None and not self.state[weight]:
                    for name in self._state_names(group):
                        self.state[weight][name] = torch.zeros_like(weight, dtype=self._state_dtype)
        return loss


class FusedAdam(_Optimizer):
    _state_dtype = torch.float32

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        *_: Any,
        set_grad_none: bool = True,
        master_weights: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": (0.9, 0.999), "weight_decay": 0, **options}, set_grad_none
        )
        self.param_groups_master = [
            {
                "params": [
                    it.detach().to(torch.float32, copy=True) if master_weights else None
                    for it in group["params"]
                ]
            }
            for group in self.param_groups
        ]


class FusedLAMB(_Optimizer):
    def __init__(
        self, params: Any, lr: float = 1e-3, *_: Any, set_grad_none: bool = True, **options: Any
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": (0.9, 0.999), "weight_decay": 0, **options}, set_grad_none
        )


class FusedSGD(_Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0,
        *_: Any,
        set_grad_none: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "weight_decay": 0, **options}, set_grad_none
        )

    def _state_names(self, group: dict[str, Any]) -> tuple[str, ...]:
        # It keeps this even with no momentum.
        return ("momentum_buffer",)

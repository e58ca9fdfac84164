"""AdamW and SGD. Clipping and skipping happen inside their fused kernels."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.vendor import apex
from megatron_lite.optim.rules.rule import UpdateRule, UpdateStep


class AdamW(UpdateRule):
    def state_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"exp_avg": shape, "exp_avg_sq": shape}

    def update(
        self, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: UpdateStep
    ) -> None:
        # The kernel advances one counter per tensor, so it gets copies of ours.
        counters = list(step.taken.repeat(len(weights)).unbind())
        adam(
            weights,
            gradients,
            state["exp_avg"],
            state["exp_avg_sq"],
            [],
            counters,
            fused=True,
            grad_scale=step.divisor,
            found_inf=step.skip,
            lr=step.lr,
            weight_decay=step.weight_decay,
            beta1=self.config.adam_beta1,
            beta2=self.config.adam_beta2,
            eps=self.config.adam_eps * step.eps_scale,
            decoupled_weight_decay=True,
            amsgrad=False,
            maximize=False,
        )


class ApexAdamW(AdamW):
    def __init__(self, config: OptimizerConfig, device: torch.device) -> None:
        super().__init__(config)
        self._kernel = apex.FusedAdam(device, config.adam_beta1, config.adam_beta2, config.adam_eps)

    def update(
        self, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: UpdateStep
    ) -> None:
        tensors = [gradients, weights, state["exp_avg"], state["exp_avg_sq"]]
        self._kernel.step(
            tensors, step.taken + 1, step.lr, step.weight_decay, step.divisor, step.skip, eps_scale=step.eps_scale
        )


class SGD(UpdateRule):
    def state_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"momentum": shape} if self.config.sgd_momentum else {}

    def update(
        self, weights: list[Tensor], gradients: list[Tensor], state: Mapping[str, list[Tensor]], step: UpdateStep
    ) -> None:
        buffers: list[Tensor | None] = [*state["momentum"]] if state else [None] * len(weights)
        sgd(
            weights,
            gradients,
            buffers,
            fused=True,
            grad_scale=step.divisor,
            found_inf=step.skip,
            lr=step.lr,
            weight_decay=step.weight_decay,
            momentum=self.config.sgd_momentum,
            dampening=0,
            nesterov=False,
            maximize=False,
        )

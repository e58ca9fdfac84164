"""AdamW and SGD on flat buffers, with master weights and ZeRO-1."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from megatron_lite.comm import Work
from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.vendor import apex
from megatron_lite.optim.buckets import Bucket

# On a CPU, one fp32 norm over millions of elements is off by about 1e-3. Short rows, summed in float64, are not.
_NORM_ROW = 4096


def sum_of_squares(flat: Tensor) -> Tensor:
    rows, tail = flat.tensor_split([len(flat) // _NORM_ROW * _NORM_ROW])
    norms = torch.cat([torch.linalg.vector_norm(rows.view(-1, _NORM_ROW), dim=1), tail.norm().view(1)])
    return norms.double().square().sum()


class Optimizer:
    """Each tensor of `masters` and `state` covers the `owned` range of its bucket.

    A master weight is at least fp32; for fp32 parameters it is the parameter itself. Nothing here reads a
    value on the host: clipping and skipping happen inside the fused kernel.
    """

    def __init__(
        self, buckets: Sequence[Bucket], config: OptimizerConfig, device: torch.device, use_apex: bool = False
    ) -> None:
        self.buckets, self._config = buckets, config
        constants = (config.adam_beta1, config.adam_beta2, config.adam_eps)
        self._apex = apex.FusedAdam(device, *constants) if use_apex and device.type != "meta" else None
        self._owned_params = [bucket.owned_weights for bucket in buckets]
        self.gradients = [bucket.owned_gradients for bucket in buckets]
        self.masters = [
            params.to(grads.dtype) for params, grads in zip(self._owned_params, self.gradients, strict=True)
        ]
        self.state = {name: [torch.zeros_like(master) for master in self.masters] for name in config.state_names}
        self.steps = torch.zeros((), dtype=torch.float32, device=device)
        self._bucket_of = {id(member.param): bucket for bucket in buckets for member in bucket.members}
        self._gathering: dict[Bucket, Work] = {}

    def reset(self) -> None:
        """Forget all past gradients."""
        self.steps.zero_()
        for tensors in self.state.values():
            for tensor in tensors:
                tensor.zero_()

    def local_sum_of_squares(self, owned: Iterable[Tensor]) -> Tensor:
        """Summed over all ranks, this counts every logical element once."""
        shares = [
            tensor if bucket.sharded else tensor[bucket.share]
            for bucket, tensor in zip(self.buckets, owned, strict=True)
            if bucket.primary
        ]
        if shares and shares[0].is_cuda:
            # A GPU sums in a tree, which is accurate as it is, and one call serves all the buckets.
            return torch.stack(torch._foreach_norm(shares)).double().square().sum()
        return sum(map(sum_of_squares, shares), self.steps.new_zeros((), dtype=torch.float64))

    @torch.no_grad()
    def step(self, rate: float, vocabulary_rate: float, divisor: Tensor, skip: Tensor) -> None:
        """Update with `gradient / divisor`, unless `skip` is true. Call `publish` afterwards."""
        config, gradients = self._config, self.gradients
        common: dict[str, Any] = {"fused": True, "maximize": False}
        common |= {"grad_scale": divisor.to(torch.float32), "found_inf": skip.to(torch.float32)}
        groups: dict[tuple[float, float], list[int]] = {}
        for index, bucket in enumerate(self.buckets):
            lr = vocabulary_rate if bucket.kind.vocabulary else rate
            groups.setdefault((lr, config.weight_decay * bucket.kind.decays), []).append(index)
        for (lr, decay), indices in groups.items():
            masters, grads, *state = (
                [of[i] for i in indices] for of in (self.masters, gradients, *self.state.values())
            )
            options: dict[str, Any] = common | {"lr": lr, "weight_decay": decay}
            if config.optimizer == "adam" and self._apex:
                self._apex.step([grads, masters, *state], self.steps + 1, lr, decay, divisor, skip)
            elif config.optimizer == "adam":
                # The kernel advances one counter per tensor, so it gets copies of ours.
                steps = list(self.steps.repeat(len(indices)).unbind())
                options |= {"beta1": config.adam_beta1, "beta2": config.adam_beta2, "eps": config.adam_eps}
                adam(
                    masters, grads, state[0], state[1], [], steps, decoupled_weight_decay=True, amsgrad=False, **options
                )
            else:
                buffers: list[Tensor | None] = [*state[0]] if state else [None] * len(indices)
                sgd(masters, grads, buffers, momentum=config.sgd_momentum, dampening=0, nesterov=False, **options)
        self.steps += ~skip

    @torch.no_grad()
    def publish(self, first: Iterable[Tensor] = ()) -> None:
        """Copy the masters to the parameters, and begin to gather them: `first`, then in forward order."""
        for params, master in zip(self._owned_params, self.masters, strict=True):
            if master.dtype != params.dtype:
                params.copy_(master)
        urgent = [self._bucket_of[id(param)] for param in first if id(param) in self._bucket_of]
        for bucket in dict.fromkeys([*urgent, *reversed(self.buckets)]):
            if bucket.sharded:
                self._gathering[bucket] = bucket.publish()

    def wait_for(self, params: Iterable[Tensor] | None = None) -> None:
        """Finish the gathers that these parameters are in. Default: all of them."""
        if self._gathering:
            buckets = list(self._gathering) if params is None else [self._bucket_of.get(id(p)) for p in params]
            for bucket in buckets:
                if bucket in self._gathering:
                    self._gathering.pop(bucket).wait()

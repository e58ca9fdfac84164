"""Applies the update rules to flat buffers, with master weights, at any ZeRO level."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatron_lite.comm import Work
from megatron_lite.config import OptimizerConfig
from megatron_lite.layout import Box, Part
from megatron_lite.optim.buckets import Bucket
from megatron_lite.optim.groups import FROZEN, ParamGroups
from megatron_lite.optim.matrices import matrix_exchanges
from megatron_lite.optim.offload import Offload
from megatron_lite.optim.rules.fused import ApexAdamW
from megatron_lite.optim.rules.registry import find_rule
from megatron_lite.optim.rules.rule import UpdateRule, UpdateStep, descend
from megatron_lite.optim.segments import Segment, owned_runs
from megatron_lite.torch_private import foreach_norm, foreach_zero_

# On a CPU, one fp32 norm over millions of elements is off by about 1e-3. Short rows, summed in float64, are not.
_NORM_ROW = 4096


def sum_of_squares(flat: Tensor) -> Tensor:
    rows, tail = flat.tensor_split([len(flat) // _NORM_ROW * _NORM_ROW])
    norms = torch.cat([torch.linalg.vector_norm(rows.view(-1, _NORM_ROW), dim=1), tail.norm().view(1)])
    return norms.double().square().sum()


def _update(rule: UpdateRule, segments: Sequence[Segment], step: UpdateStep) -> None:
    masters = [segment.master for segment in segments]
    gradients = [segment.gradient for segment in segments]
    if rule.whole_matrices:  # The exchanges have put directions in the gradients' place.
        descend(masters, gradients, step)
    else:
        state = {name: [segment.state[name] for segment in segments] for name in segments[0].state}
        rule.update(masters, gradients, state, step)


class Optimizer:
    """Nothing here reads a value on the host: clipping and skipping happen on the device.

    Attributes:
        masters, gradients: One for each bucket, covering its `owned` range. A master weight is at least fp32; for fp32
            parameters it is the parameter itself.
        segments: Those ranges, cut wherever the rule, the rate or the decay changes. They hold the state of rules that
            treat each element alone.
        exchanges: They hold the state of a rule that needs whole matrices.
        state: Every tensor of both, by the state's name.
        first_steps: For each weight that was thawed during the run, the updates before that.
        offload: Knows which masters and state are in the host's memory. Have it `settle` before touching those.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        config: OptimizerConfig,
        device: torch.device,
        use_apex: bool = False,
        *,
        width_ratio: float = 1.0,
    ) -> None:
        self.buckets = buckets
        self._config = config
        self._rules = {name: find_rule(name)(config) for name in ("adam", config.optimizer)}
        if use_apex and device.type != "meta":
            self._rules["adam"] = ApexAdamW(config, device)
        self._owned_params = [bucket.owned_weights for bucket in buckets]
        self.gradients = [bucket.owned_gradients for bucket in buckets]
        self.offload = Offload(device, config.offloaded_fraction)
        on_host = self.offload.choose([len(gradients) for gradients in self.gradients])
        self.masters = [
            self.offload.master_of(bucket.owned_weights, bucket.gradient_dtype, on_host=host)
            for bucket, host in zip(buckets, on_host, strict=True)
        ]
        self._has_unpublished_step = False
        groups = ParamGroups(config, width_ratio=width_ratio)
        self.segments = [
            segment
            for bucket, master, host in zip(buckets, self.masters, on_host, strict=True)
            for segment in self._cut(bucket, master, groups, on_host=host)
        ]
        self._uncut = self.segments
        self.first_steps: dict[str, int] = {}
        rule = self._rules[config.optimizer]
        self.exchanges = []
        if rule.whole_matrices:
            self.exchanges = matrix_exchanges(rule, config.optimizer, buckets, groups, self.offload)
        states = [segment.state for segment in self.segments]
        states += [entry.state for exchange in self.exchanges for entry in exchange.rounds]
        self.state = {name: [state[name] for state in states if name in state] for name in config.state_names}
        self.steps = torch.zeros((), dtype=torch.float32, device=device)
        self._bucket_of = {id(member.param): bucket for bucket in buckets for member in bucket.members}
        self._gathering: dict[Bucket, Work] = {}

    def _cut(self, bucket: Bucket, master: Tensor, groups: ParamGroups, *, on_host: bool) -> Iterator[Segment]:
        for span, treatment in owned_runs(bucket, groups):
            local = slice(span.start - bucket.owned.start, span.stop - bucket.owned.start)
            weights = master[local]
            state = {}
            if treatment.rule is not None and not (rule := self._rules[treatment.rule]).whole_matrices:
                for name in rule.state_shapes(tuple(weights.shape)):
                    state[name] = self.offload.zeros(weights.shape, weights.dtype, on_host=on_host)
            yield Segment(bucket, span, treatment, weights, bucket.owned_gradients[local], state)

    def set_first_steps(self, first_steps: Mapping[str, int]) -> None:
        """Have these weights count their updates from the given ones on."""
        self.first_steps = dict(first_steps)
        self.segments = [piece for segment in self._uncut for piece in segment.split(first_steps)]

    def state_regions(self, *, unique: bool) -> Iterator[tuple[str, Part, Box, Tensor]]:
        """Each state's name with its logical regions. With `unique`, the ranks between them yield each element once."""
        self.offload.settle()
        for name in self.state:
            for segment in self.segments:
                if name in segment.state:
                    yield from ((name, *region) for region in segment.regions(segment.state[name], unique=unique))
        for exchange in self.exchanges:
            yield from exchange.state_regions()

    def gradient_regions(self, *, unique: bool) -> Iterator[tuple[Part, Box, Tensor]]:
        for segment in self.segments:
            if segment.treatment != FROZEN:
                yield from segment.regions(segment.gradient, unique=unique)

    def drop_frozen_gradients(self) -> None:
        """One product gives the gradient of a whole fused parameter. Its frozen parts must not count in the norm."""
        if frozen := [segment.gradient for segment in self.segments if segment.treatment == FROZEN]:
            foreach_zero_(frozen)

    def reset(self) -> None:
        """Forget all past gradients."""
        self.offload.settle()
        self.steps.zero_()
        self.set_first_steps({})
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
        if shares and all(share.is_cuda for share in shares):
            # A GPU sums in a tree, which is accurate as it is, and one call serves all the buckets.
            return torch.stack(foreach_norm(shares)).double().square().sum()
        return sum(map(sum_of_squares, shares), self.steps.new_zeros((), dtype=torch.float64))

    @torch.no_grad()
    def step(self, rate: float, vocabulary_rate: float, divisor: Tensor, skip: Tensor) -> None:
        """Update with `gradient / divisor`, unless `skip` is true. Call `publish` afterwards."""
        step = UpdateStep(
            lr=rate, weight_decay=0, eps_scale=1, taken=self.steps, divisor=divisor.float(), skip=skip.float()
        )
        for exchange in self.exchanges:
            exchange.replace_gradients(step)
        for (name, lr, decay, eps_scale, first_step), segments in self._alike(rate, vocabulary_rate).items():
            taken = self.steps - first_step if first_step else self.steps
            own = replace(step, lr=lr, weight_decay=decay, eps_scale=eps_scale, taken=taken)
            offloaded = [segment for segment in segments if self.offload.holds_any_of(segment)]
            if resident := [segment for segment in segments if not self.offload.holds_any_of(segment)]:
                _update(self._rules[name], resident, own)
            for piece in self.offload.stream_segments(offloaded):
                _update(self._rules[name], [piece], own)
        self.steps += ~skip
        self._has_unpublished_step = True

    def _alike(self, rate: float, vocabulary_rate: float) -> dict[tuple[str, float, float, float, int], list[Segment]]:
        """The segments that one kernel can update: by rule, rate, decay, epsilon and first step."""
        found: dict[tuple[str, float, float, float, int], list[Segment]] = {}
        for segment in self.segments:
            treatment = segment.treatment
            if treatment.rule is not None:
                lr = (vocabulary_rate if treatment.vocabulary else rate) * treatment.lr_scale
                decay = self._config.weight_decay if treatment.weight_decay is None else treatment.weight_decay
                key = (treatment.rule, lr, decay * treatment.decay_scale, treatment.eps_scale, treatment.first_step)
                found.setdefault(key, []).append(segment)
        return found

    @torch.no_grad()
    def publish(self, first: Iterable[Tensor] = ()) -> None:
        """Copy the masters to the parameters, and begin to gather them: `first`, then in forward order."""
        for params, master in zip(self._owned_params, self.masters, strict=True):
            if master.dtype == params.dtype:
                continue
            if not self.offload.holds(master):
                params.copy_(master)
            elif not self._has_unpublished_step:  # A step has copied each piece while it was on the device.
                self.offload.upload(params, master)
        self._has_unpublished_step = False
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

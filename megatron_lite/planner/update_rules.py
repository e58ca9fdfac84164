"""How freezing and a rule on whole matrices change the costs of an optimizer that treats every element alike."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from megatron_lite.config import OptimizerConfig
from megatron_lite.layout import Layout, ParamSpec, place
from megatron_lite.optim.groups import FROZEN, ParamGroups
from megatron_lite.optim.matrices import STACK_SIZE
from megatron_lite.optim.rules.registry import find_rule
from megatron_lite.planner.hardware import Hardware

Shape = tuple[int, ...]

# Held at once, of a stack's size: itself, the state's trial copy, and the iterates with their Gram matrices.
_STACK_COPIES = 4
# Over a stack's bytes, outside the products: in and out, the momentum and its copy, the norm and the scale.
_STACK_PASSES = 22
_STACK_KERNELS = 30


class Training(NamedTuple):
    """Of one local tensor's logical tensors, those of all experts included.

    Attributes:
        frozen: The share of their elements that is frozen.
        whole: The share that a rule takes as whole matrices, and `matrices` the count of each shape among those.
    """

    frozen: float = 0.0
    whole: float = 0.0
    matrices: tuple[tuple[Shape, int], ...] = ()

    @classmethod
    def of(cls, spec: ParamSpec, settings: OptimizerConfig) -> Training:
        if not settings.freeze and not settings.has_matrix_rule:
            return cls()
        groups = ParamGroups(settings)
        total = frozen = 0
        matrices = Counter[Shape]()
        for piece in place(spec, Layout(), 0):
            treatment = groups.treatment(spec, piece.part)
            total += piece.box.numel
            if treatment == FROZEN:
                frozen += piece.box.numel
            elif settings.has_matrix_rule and treatment.rule == settings.optimizer:
                matrices[piece.part.shape] += 1
        whole = sum(math.prod(shape) * count for shape, count in matrices.items())
        return cls(frozen / max(total, 1), whole / max(total, 1), tuple(matrices.items()))


def elementwise_states(settings: OptimizerConfig) -> int:
    """The tensors that are kept for a weight that is no whole matrix."""
    return 2 if settings.has_matrix_rule else len(settings.state_names)


class MatrixCosts(NamedTuple):
    """On the rank with the most matrices. `scratch` is held only during the update."""

    state: int = 0
    scratch: int = 0
    seconds: float = 0.0


def matrix_costs(
    matrices: Iterable[tuple[Shape, int]],
    holders: int,
    itemsize: int,
    settings: OptimizerConfig,
    hardware: Hardware,
    *,
    stride: int = 1,
) -> MatrixCosts:
    """Of matrices, by shape and count, that are dealt out to `holders` ranks. A plug-in's products are not known."""
    counts = Counter[Shape]()
    for shape, count in matrices:
        counts[shape] += count
    rule = find_rule(settings.optimizer)(settings)
    state = scratch = dealt = 0
    seconds = 0.0
    for shape in sorted(counts, key=lambda shape: (-math.prod(shape), shape)):
        own = len(range(-dealt % holders, counts[shape], holders))
        dealt += counts[shape]
        size = math.prod(shape)
        stack = min(own, max(STACK_SIZE // size, 1))
        if not stack:
            continue
        state += own * itemsize * sum(map(math.prod, rule.state_shapes(shape).values()))
        scratch = max(scratch, _STACK_COPIES * stack * size * itemsize)
        once = hardware.memory_seconds(_STACK_PASSES * stack * size * itemsize, _STACK_KERNELS)
        once += 2 * hardware.transfer_seconds("all_to_all", stack * size * itemsize, holders, stride)
        if settings.optimizer == "muon":
            short, long = sorted(shape)
            width = 2 if settings.muon_fp32_matmul_prec == "medium" and itemsize == 4 else itemsize
            step = 2 * hardware.gemm_seconds(stack * short, short, long, width)
            step += hardware.gemm_seconds(stack * short, short, short, width)
            once += settings.muon_num_ns_steps * step
        seconds += own / stack * once
    return MatrixCosts(state, scratch, seconds)

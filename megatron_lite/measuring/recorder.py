"""Turns the operators that run on the meta device into the steps of a trace, and follows the memory that they take."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megatron_lite.measuring.meta_calls import call_operator
from megatron_lite.measuring.trace import FLASH, FORWARD, Attend, AttentionShape, Launch, Product, TraceStep
from megatron_lite.torch_private import TorchDispatchMode, cpu_flash_attention, cpu_flash_attention_backward, schema_of

aten = torch.ops.aten

# For each matrix product, the place of its left operand among the arguments.
_LEFT_OPERAND = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten.dot: 0, aten.addmm: 1, aten.addmm_: 1, aten.addmv: 1}
_LEFT_OPERAND |= {aten.baddbmm: 1, aten.baddbmm_: 1}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}


class Recorder(TorchDispatchMode):
    """Storages are known by their `id`, which torch keeps for as long as a storage lives.

    Attributes:
        phase: The pass that is running.
        weights: The storages of parameters and of their gradients.
        live_bytes, peak_bytes: Of the storages that were made under this mode.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[TraceStep] = []
        self.phase = FORWARD
        self.weights: set[int] = set()
        self.live_bytes = 0
        self.peak_bytes = 0
        self._live: dict[int, int] = {}
        self._expert_rows: set[int] = set()
        self._fused_products: list[Product] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        result = call_operator(func, args, kwargs)
        operator = func.overloadpacket
        if self._fused_products is not None:
            self._fused_products += _products(operator, args, result)
            return result
        inputs = _tensors_in([args, [value for name, value in kwargs.items() if name != "out"]])
        outputs = _tensors_in(result)
        made = self._follow_new(outputs, _tensors_in([inputs, kwargs.get("out")]))
        if operator is cpu_flash_attention:
            self.steps.append(Attend(self.phase, _shape_of_flash(*args[:3]), is_gradient=False))
        elif operator is cpu_flash_attention_backward:
            self.steps.append(Attend(self.phase, _shape_of_flash(*args[1:4]), is_gradient=True))
        elif outputs and operator not in _ALLOCATIONS and (made or schema_of(func).is_mutable):
            self.add_launch([*inputs, *outputs], _products(operator, args, result))
        return result

    def add_launch(self, touched: list[Tensor], products: list[Product], *, experts: int = 0) -> None:
        """A kernel that reads or writes each of the `touched` tensors once."""
        nbytes = 0
        weight_bytes = 0
        for tensor in touched:
            storage = tensor.untyped_storage()
            size = min(tensor.nbytes, storage.nbytes())  # An expanded tensor is read only once.
            if id(storage) in self.weights:
                weight_bytes += size
            else:
                nbytes += size
                if experts:
                    self._expert_rows.add(id(storage))
        itemsize = min((tensor.itemsize for tensor in touched if tensor.is_floating_point()), default=4)
        self.steps.append(Launch(self.phase, nbytes, weight_bytes, tuple(products), itemsize, experts))

    def as_one_kernel(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `function`. Only its arguments and results count as memory, as they do in a fused kernel."""
        if self._fused_products is not None:
            return function(*args, **kwargs)
        with self.unrecorded() as products:
            result = function(*args, **kwargs)
        inputs = _tensors_in([args, list(kwargs.values())])
        made = self._follow_new(_tensors_in(result), inputs)
        # A fused kernel's products with vectors are sums, for which it needs no tensor cores.
        of_matrices = [product for product in products if min(product.m, product.k, product.n) > 1]
        self.add_launch([*inputs, *made], of_matrices)
        return result

    @contextmanager
    def unrecorded(self) -> Iterator[list[Product]]:
        """Operators leave no step and take no memory here. It gives a list of their products."""
        outer = self._fused_products
        self._fused_products = []
        try:
            yield self._fused_products
        finally:
            self._fused_products = outer

    @property
    def live_bytes_of_experts(self) -> int:
        """Of the rows that went into or came out of an expert's product."""
        return sum(self._live.get(storage, 0) for storage in self._expert_rows)

    def _follow_new(self, outputs: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        made = []
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if id(storage) not in known and id(storage) not in self._live:
                made.append(tensor)
                self._expert_rows.discard(id(storage))
                self._live[id(storage)] = storage.nbytes()
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return made

    def _release(self, storage: int) -> None:
        self.live_bytes -= self._live.pop(storage)


def _tensors_in(value: Any) -> list[Tensor]:
    """A tensor on the host is no part of a device's work."""
    if isinstance(value, Tensor):
        return [value] if value.is_meta else []
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


def _products(operator: Any, args: Any, result: Any) -> list[Product]:
    if operator in _LEFT_OPERAND:
        left, right = args[_LEFT_OPERAND[operator] :][:2]
        m = left.shape[-2] if left.dim() > 1 else 1
        n = right.shape[-1] if right.dim() > 1 else 1
        return [Product(m, left.shape[-1], n, math.prod(left.shape[:-2]))]
    if operator is aten.convolution:
        x, weight, _, _, _, _, transposed, _, groups = args
        return [_convolution(x if transposed else result, weight, groups)]
    if operator is aten.convolution_backward:
        grad, x, weight, _, _, _, _, transposed, _, groups, wanted = args
        return [_convolution(x if transposed else grad, weight, groups)] * sum(wanted[:2])
    return []


def _convolution(output: Tensor, weight: Tensor, groups: int) -> Product:
    places = output.numel() // output.shape[1]
    return Product(places, math.prod(weight.shape[1:]), len(weight) // groups, groups)


def _shape_of_flash(q: Tensor, k: Tensor, v: Tensor) -> AttentionShape:
    """Of `[b, heads, s, d]` tensors."""
    return AttentionShape(
        seq_length=q.shape[2],
        batch=len(q),
        cp=1,
        heads=q.shape[1],
        kv_heads=k.shape[1],
        head_size=q.shape[3],
        value_size=v.shape[3],
        size=q.itemsize,
        window=None,
        kernel=FLASH,
        drops=False,
    )

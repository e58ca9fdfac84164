"""How long the steps that layers are made of take, by pass and by cause."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from megatron_lite.architecture.kinds.attention import mean_visible_keys
from megatron_lite.measuring.trace import BLOCKS, FLASH, UNFUSED, AttentionShape
from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.shapes import Shapes
from megatron_lite.schedule.kinds import defers_weights
from megatron_lite.tensor_parallel.overlap import count_pieces

# Passes over the scores, forward and backward, besides the GEMMs': softmax, and dropout with its mask.
_SOFTMAX_PASSES = (2, 3)
_DROPOUT_PASSES = (2.5, 2.5)
# Flash attention's backward computes the scores again: five products to forward's two.
_FLASH_BACKWARD = 2.5
# Each block of queries computes a whole block on the diagonal, though half of it is hidden.
_FLASH_BLOCK = {"cuda": 128, "cpu": 512}
# `MatmulBlocks` with a cap: a block's queries and keys, and its kernels and passes over the scores, in each direction.
_BLOCK_QUERIES = 256
_BLOCK_KEYS = 1024
_BLOCK_KERNELS = (22, 32)
_BLOCK_PASSES = (15, 28)
# To find one scale for a whole tensor takes a reduction, and a fill before it.
_LAUNCHES_OF_A_CAST = {"blockwise": 1, "tensorwise": 3}


@dataclass
class PassTimes:
    """Seconds of the forward pass, of backward for the inputs, and of backward for the weights."""

    forward: float = 0.0
    backward: float = 0.0
    weight: float = 0.0
    causes: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def total(self) -> float:
        return self.forward + self.backward + self.weight

    def add(self, cause: str, forward: float = 0.0, backward: float = 0.0, weight: float = 0.0) -> None:
        self.forward += forward
        self.backward += backward
        self.weight += weight
        self.causes[cause] += forward + backward + weight

    def include(self, other: PassTimes, times: float = 1, recomputed: float = 0) -> None:
        """Add `other` some `times`, and its forward pass to backward `recomputed` times."""
        self.forward += times * other.forward
        self.backward += times * other.backward
        self.weight += times * other.weight
        for cause, seconds in other.causes.items():
            self.causes[cause] += times * seconds
        if recomputed:
            self.add("recompute", backward=recomputed * other.forward)


@dataclass(frozen=True)
class Timing:
    shapes: Shapes
    hardware: Hardware

    def passes(self, elements: float, *, forward: float, backward: float, kernels: int) -> PassTimes:
        """Memory-bound kernels, which read and write `elements` so many times."""
        nbytes = elements * self.shapes.size
        seconds = self.hardware.memory_seconds
        work = PassTimes()
        work.add("elementwise", seconds(forward * nbytes, kernels), seconds(backward * nbytes, kernels))
        return work

    def dropout(self, elements: float) -> PassTimes:
        """Of the hidden states, if the model has any."""
        work = PassTimes()
        if self.shapes.model.hidden_dropout:
            seconds = elements * self.hardware.dropout_ns * 1e-9
            work.add("elementwise", seconds, seconds)
        return work

    def linear(
        self, rows: float, inputs: int, outputs: int, pieces: int = 1, *, is_head: bool = False
    ) -> tuple[float, float, float]:
        """Its three products. The head is never in FP8."""
        gemm = self.hardware.gemm_seconds
        size = self.shapes.size
        if self.shapes.model.fp8 and not is_head:
            transposing = self.hardware.memory_seconds(2 * inputs * outputs)
            forward = pieces * self._fp8_product(rows / pieces, inputs, outputs)
            backward = pieces * (self._fp8_product(rows / pieces, outputs, inputs) + transposing)
        else:
            forward = pieces * gemm(rows / pieces, inputs, outputs, size)
            backward = pieces * gemm(rows / pieces, outputs, inputs, size)
        weight = 0.0 if self.shapes.model.lora_rank else gemm(outputs, rows, inputs, size, accumulate=True)
        return forward, backward, weight

    def _fp8_product(self, rows: float, inputs: int, outputs: int) -> float:
        """With the cast of its rows. To find one scale for all of them takes a pass of its own."""
        reads = 1 if self.shapes.model.fp8_recipe == "blockwise" else 2
        cast = self.hardware.memory_seconds(rows * inputs * (reads * self.shapes.size + 1), kernels=reads)
        return cast + self.hardware.gemm_seconds(rows, inputs, outputs, itemsize=1)

    def fp8_host_us(self, *, forward: float, backward: float, experts: float = 0) -> float:
        """What FP8 adds to the host's time for so many products with a weight: casts, and backward's transposes.

        Args:
            experts: If each is a grouped product, of how many. FP8 multiplies them in turn, and copies each result.
        """
        model = self.shapes.model
        if not model.fp8:
            return 0.0
        products = forward + backward
        launches = products * _LAUNCHES_OF_A_CAST["blockwise" if model.fp8_recipe == "blockwise" else "tensorwise"]
        launches += backward
        if experts:  # A grouped product was two launches too.
            launches = experts * launches + (experts - 1) * 2 * products
        return launches * self.hardware.host_kernel_us

    def fp8_host_us_of_column_then_row(self) -> float:
        """The column-parallel layer's backward is not cut into pieces."""
        pieces = self._pieces()
        return self.fp8_host_us(forward=2 * pieces, backward=pieces + 1)

    def row_collectives(self) -> tuple[float, float]:
        """After a row-parallel layer, forward and backward."""
        shapes = self.shapes
        if shapes.model.sequence_parallel:
            seconds = self.hardware.transfer_seconds("all_gather", shapes.whole_bytes, shapes.tp)
            return seconds, seconds
        return self.hardware.transfer_seconds("all_reduce", shapes.whole_bytes, shapes.tp), 0.0

    def column_then_row(self, outputs: int, inputs: int) -> PassTimes:
        """A column-parallel layer with so many local `outputs`, and a row-parallel one with so many `inputs`."""
        shapes = self.shapes
        model = shapes.model
        exposed = self.hardware.exposed_seconds
        pieces = self._pieces()
        column = self.linear(shapes.tokens, model.hidden_size, outputs, pieces)
        row = self.linear(shapes.tokens, inputs, model.hidden_size, pieces)
        work = PassTimes()
        work.add("GEMMs", *column)
        work.add("GEMMs", *row)
        seconds = self.row_collectives()[0]
        # A weight pass that is deferred cannot hide the reduction, and gathers for itself.
        deferred = defers_weights(model.pipeline_schedule)
        reduction = exposed(seconds, 0 if deferred else column[2])
        if not model.sequence_parallel:
            work.add("TP", seconds, reduction)
            return work
        forward = self._exposed_in_pieces(column[0]) + self._exposed_in_pieces(row[0])
        regather = exposed(seconds, 0 if deferred else column[1])
        work.add("TP", forward, self._exposed_in_pieces(row[1]) + reduction, regather)
        return work

    def _exposed_in_pieces(self, product_seconds: float) -> float:
        """Each piece is a collective of its own, which makes all the hops again. One has no GEMM to hide behind."""
        pieces = self._pieces()
        piece = self.hardware.transfer_seconds("all_gather", self.shapes.whole_bytes / pieces, self.shapes.tp)
        return piece + (pieces - 1) * self.hardware.exposed_seconds(piece, product_seconds / pieces)

    def collectives_of_column_then_row(self) -> tuple[int, int]:
        """Under SP, a column-parallel layer's backward gathers and scatters, and neither is cut into pieces."""
        if self.shapes.tp == 1:
            return 0, 0
        if not self.shapes.model.sequence_parallel:
            return 1, 1
        pieces = self._pieces()
        return 2 * pieces, pieces + 2

    def _pieces(self) -> int:
        """How many parts --tp-comm-overlap cuts a GEMM and its collective into."""
        model = self.shapes.model
        return count_pieces(self.shapes.stream) if model.sequence_parallel and model.tp_comm_overlap else 1

    def attention(self, shape: AttentionShape) -> PassTimes:
        """The kernel, and its traffic under CP."""
        hardware = self.hardware
        vectors = shape.tokens * (shape.heads + shape.kv_heads) * (shape.head_size + shape.value_size) * shape.size
        kernel = {FLASH: self._flash, BLOCKS: self._blocks, UNFUSED: self._unfused}[shape.kernel]
        forward, backward = kernel(shape, vectors)
        work = PassTimes()
        work.add("attention", forward, backward)
        if shape.cp == 1 or not shape.gathers:
            return work

        if shape.ring:
            work.add("CP", *self._ring(shape, forward, backward))
            return work

        nbytes = 2 * shape.batch * shape.seq_length * shape.kv_heads * shape.head_size * shape.size
        transfer = hardware.transfer_seconds("all_gather", nbytes, shape.cp, self.shapes.tp)
        if shape.kernel != FLASH or shape.window is not None or shape.drops:
            gather = transfer + hardware.memory_seconds(4 * nbytes, 4)
            work.add("CP", gather, 2 * gather)
            return work
        # A rank's own block is 1/cp of its scores. Half of its backward hides each collective there.
        own = forward / shape.cp if hardware.device == "cuda" else 0.0
        work.add("CP", max(transfer - own, 0), 2 * max(transfer - _FLASH_BACKWARD * own / 2, 0))
        work.add("CP", hardware.memory_seconds(2 * vectors, 3), hardware.memory_seconds(2 * nbytes + 3 * vectors, 10))
        return work

    def _ring(self, shape: AttentionShape, forward: float, backward: float) -> tuple[float, float]:
        """What the hops add to attention that takes so many seconds: each runs behind 1/cp of it."""
        hardware = self.hardware
        hops = shape.cp - 1
        precise = self.shapes.precise_size
        keys, gradients = (
            hardware.transfer_seconds("send", shape.shard_elements * size, shape.cp, self.shapes.tp)
            for size in (shape.size, precise)
        )
        cover = 1 / shape.cp if hardware.device == "cuda" else 0.0
        # Each hop reads a result, and reads and writes the sum that it joins.
        queries = shape.tokens * shape.heads * shape.head_size
        merging = hardware.memory_seconds(queries * (shape.size + 2 * precise), 4)
        summing = hardware.memory_seconds((queries + shape.shard_elements) * (shape.size + 2 * precise), 10)
        return (
            hops * max(keys - cover * forward, 0) + shape.cp * merging,
            hops * max(keys + gradients - cover * backward, 0) + shape.cp * summing,
        )

    def head_exchange(self, elements: int) -> PassTimes:
        """One all-to-all of CP, on so many of a rank's elements, with the copies before and after it."""
        shapes = self.shapes
        ranks = shapes.model.context_parallel_size
        seconds = self.hardware.transfer_seconds("all_to_all", elements * shapes.size, ranks, shapes.tp)
        work = self.passes(elements, forward=4, backward=4, kernels=2)
        work.add("CP", seconds, seconds)
        return work

    def _flash(self, shape: AttentionShape, vectors: int) -> tuple[float, float]:
        hardware = self.hardware
        block = _FLASH_BLOCK[hardware.device]
        scores = _computed_scores(shape, block)
        if hardware.device == "cuda":  # With few heads, the rest wait for the multiprocessor that has the last queries.
            most_keys = min(shape.seq_length, (shape.window or shape.seq_length) + block)
            scores = max(scores, hardware.multiprocessors * min(block, shape.seq_length) * most_keys)
        flops = 2 * scores * (shape.head_size + shape.value_size)
        seconds = flops / (hardware.peak_flops(shape.size) * hardware.attention_efficiency)
        seconds += hardware.memory_seconds(vectors, kernels=min(shape.cp, 3))
        return seconds, _FLASH_BACKWARD * seconds

    def _blocks(self, shape: AttentionShape, vectors: int) -> tuple[float, float]:
        """It works in fp32, in many small kernels, and on a GPU it may wait for the host to launch them."""
        hardware = self.hardware
        size = max(shape.size, 4)
        scores = _computed_scores(shape, _BLOCK_QUERIES)
        strips = -(-shape.seq_length // shape.cp // _BLOCK_QUERIES)
        blocks = strips * (1.5 + mean_visible_keys(shape.seq_length, shape.window) / _BLOCK_KEYS)
        products = 2 * scores * (shape.head_size + shape.value_size)
        products /= hardware.peak_flops(size) * hardware.gemm_efficiency
        seconds = []
        for times, passes, kernels in zip((1, _FLASH_BACKWARD), _BLOCK_PASSES, _BLOCK_KERNELS, strict=True):
            device = times * products + hardware.memory_seconds(passes * scores * size + vectors, blocks * kernels)
            seconds.append(max(device, blocks * kernels * hardware.host_kernel_us * 1e-6))
        return seconds[0], seconds[1]

    def _unfused(self, shape: AttentionShape, vectors: int) -> tuple[float, float]:
        hardware = self.hardware
        scores = shape.tokens * shape.heads * shape.seq_length
        product = scores * (shape.head_size + shape.value_size)
        seconds = product / (hardware.peak_flops(shape.size) * hardware.gemm_efficiency)
        seconds += hardware.memory_seconds(scores * shape.size + vectors / 2)
        both = []
        for products, softmax, dropout in zip((2, 4), _SOFTMAX_PASSES, _DROPOUT_PASSES, strict=True):
            passes = softmax + dropout if shape.drops else softmax
            mask = scores * hardware.dropout_ns * 1e-9 if shape.drops else 0.0
            both.append(products * seconds + hardware.memory_seconds(passes * scores * shape.size, 2) + mask)
        return both[0], both[1]


def _computed_scores(shape: AttentionShape, block: int) -> float:
    keys = min(mean_visible_keys(shape.seq_length, shape.window) + block / 2, shape.seq_length)
    return shape.tokens * shape.heads * keys


Work = PassTimes  # Its name in the first release.

"""How long a micro-batch takes in a layer, the embedding and the head, by pass and by cause."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from megatron_lite.planner.hardware import Hardware
from megatron_lite.planner.shapes import Shapes
from megatron_lite.tensor_parallel.cross_entropy import chunk_tokens
from megatron_lite.tensor_parallel.overlap import count_pieces

# Passes over the scores, forward and backward, besides the GEMMs': softmax, and dropout with its mask.
_SOFTMAX_PASSES, _DROPOUT_PASSES = (2, 3), (2.5, 2.5)
# Flash attention's backward computes the scores again: five products to forward's two.
_FLASH_BACKWARD = 2.5
# Each block of queries computes a whole block on the diagonal, though half of it is hidden.
_FLASH_BLOCK = {"cuda": 128, "cpu": 512}
_ROUTING_KERNELS = 16
_LOGIT_PASSES = {"cuda": 3, "cpu": 6}
# Of the host's time to launch a layer's kernels, which `Hardware` gives.
_HOST_FORWARD_SHARE = 0.4


@dataclass
class Work:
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

    def include(self, other: Work, times: float = 1, recomputed: float = 0) -> None:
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

    def layer(self, sparse: bool) -> Work:
        shapes, model, work = self.shapes, self.shapes.model, Work()
        work.include(self._passes(2 * shapes.stream * model.hidden_size, 3, 4, 2), 1, model.recomputes("layernorm"))
        sums = 2 if model.add_bias_linear or model.hidden_dropout else 1
        work.include(self._passes(sums * shapes.stream * model.hidden_size, 3, 2 * (sums - 1), sums))
        work.include(self._dropout(2 * shapes.stream * model.hidden_size * bool(model.hidden_dropout)))

        width = shapes.query + 2 * shapes.key
        work.include(self._column_then_row(width, shapes.query))
        copies = bool(model.rotary_channels) + 2 * model.qk_layernorm
        work.include(self._passes(shapes.tokens * width, 2 * copies, 2 * max(copies, 1), max(copies, 1)))
        work.include(self._attention(), 1, model.recomputes("core_attn"))
        if sparse:
            work.include(self._moe(), 1, model.recomputes("moe"))
        else:
            work.include(self._mlp(model.ffn_hidden_size), 1, model.recomputes("mlp"))
        if self.hardware.device == "cuda":
            forward, backward = self._host_seconds(sparse)
            work.add("host", max(forward - work.forward, 0), max(backward - work.backward - work.weight, 0))
        return work

    def _host_seconds(self, sparse: bool) -> tuple[float, float]:
        """To launch a layer's forward pass, and its backward pass."""
        hardware = self.hardware
        kernels = hardware.host_moe_layer_us if sparse else hardware.host_dense_layer_us
        forward, backward = self.collectives(sparse)
        return (
            1e-6 * (_HOST_FORWARD_SHARE * kernels + forward * hardware.host_collective_us),
            1e-6 * ((1 - _HOST_FORWARD_SHARE) * kernels + backward * hardware.host_collective_us),
        )

    def collectives(self, sparse: bool) -> tuple[int, int]:
        """How many calls a layer makes, forward and backward."""
        model = self.shapes.model
        calls = [(0, 0)]
        if self.shapes.tp > 1:
            calls.append(self._collectives_of_two_linears())
            if not sparse or model.moe_shared_expert_intermediate_size:
                calls.append(self._collectives_of_two_linears())
            if sparse and not model.sequence_parallel:
                calls.append((1, 1))
        if model.context_parallel_size > 1:
            calls.append((1, 2))
        if sparse and model.expert_model_parallel_size * model.expert_tensor_parallel_size > 1:
            calls.append((3, 2))  # The counts, and the rows there and back.
        forward, backward = zip(*calls, strict=True)
        return sum(forward), sum(backward)

    def _collectives_of_two_linears(self) -> tuple[int, int]:
        """Under SP, a column-parallel layer's backward gathers and scatters, and neither is cut into pieces."""
        model = self.shapes.model
        if not model.sequence_parallel:
            return 1, 1
        pieces = self._pieces()
        return 2 * pieces, pieces + 2

    def _pieces(self) -> int:
        """How many parts --tp-comm-overlap cuts a GEMM and its collective into."""
        model = self.shapes.model
        return count_pieces(self.shapes.stream) if model.sequence_parallel and model.tp_comm_overlap else 1

    def embedding(self) -> Work:
        shapes, model = self.shapes, self.shapes.model
        work = self._passes(shapes.tokens * model.hidden_size, 2, 3, 4)
        work.include(self._dropout(shapes.stream * model.hidden_size * bool(model.hidden_dropout)))
        work.add("TP", *self._row_collectives())
        return work

    def head(self) -> Work:
        """It finds both its gradients in the forward pass, a chunk of tokens at a time."""
        shapes, hardware, hidden = self.shapes, self.hardware, self.shapes.model.hidden_size
        chunks = -(-shapes.tokens // chunk_tokens(shapes.tokens, shapes.vocabulary, hardware.device))
        rows, work = shapes.tokens / chunks, self._passes(shapes.stream * hidden, 2, 5, 2)
        work.add("GEMMs", chunks * sum(self._linear(rows, hidden, shapes.vocabulary)))
        logits = _LOGIT_PASSES[hardware.device] * rows * shapes.vocabulary * shapes.size
        work.add("elementwise", chunks * hardware.memory_seconds(logits, kernels=4))
        statistics = hardware.transfer_seconds("all_gather", 12 * rows * shapes.tp, shapes.tp)
        work.add("TP", chunks * statistics + sum(self._row_collectives()))
        return work

    def _passes(self, elements: float, forward: float, backward: float, kernels: int) -> Work:
        """Memory-bound kernels, which read and write `elements` so many times."""
        work, nbytes, seconds = Work(), elements * self.shapes.size, self.hardware.memory_seconds
        work.add("elementwise", seconds(forward * nbytes, kernels), seconds(backward * nbytes, kernels))
        return work

    def _dropout(self, elements: float) -> Work:
        work, seconds = Work(), elements * self.hardware.dropout_ns * 1e-9
        work.add("elementwise", seconds, seconds)
        return work

    def _linear(self, rows: float, inputs: int, outputs: int, pieces: int = 1) -> tuple[float, float, float]:
        gemm, size = self.hardware.gemm_seconds, self.shapes.size
        weight = 0.0 if self.shapes.model.lora_rank else gemm(outputs, rows, inputs, size, accumulate=True)
        forward, backward = gemm(rows / pieces, inputs, outputs, size), gemm(rows / pieces, outputs, inputs, size)
        return pieces * forward, pieces * backward, weight

    def _row_collectives(self) -> tuple[float, float]:
        """After a row-parallel layer, forward and backward."""
        shapes = self.shapes
        nbytes = shapes.tokens * shapes.model.hidden_size * shapes.size
        if shapes.model.sequence_parallel:
            return (self.hardware.transfer_seconds("all_gather", nbytes, shapes.tp),) * 2
        return self.hardware.transfer_seconds("all_reduce", nbytes, shapes.tp), 0.0

    def _column_then_row(self, outputs: int, inputs: int) -> Work:
        shapes, model, exposed, work = self.shapes, self.shapes.model, self.hardware.exposed_seconds, Work()
        pieces = self._pieces()
        column = self._linear(shapes.tokens, model.hidden_size, outputs, pieces)
        row = self._linear(shapes.tokens, inputs, model.hidden_size, pieces)
        work.add("GEMMs", *column)
        work.add("GEMMs", *row)
        seconds, cover = self._row_collectives()[0], (pieces - 1) / pieces
        # A weight pass that is deferred cannot hide the reduction, and gathers for itself.
        deferred = model.pipeline_schedule == "zero-bubble"
        reduction = exposed(seconds, 0 if deferred else column[2])
        if not model.sequence_parallel:
            work.add("TP", seconds, reduction)
            return work
        forward = exposed(seconds, cover * column[0]) + exposed(seconds, cover * row[0])
        regather = exposed(seconds, 0 if deferred else column[1])
        work.add("TP", forward, exposed(seconds, cover * row[1]) + reduction, regather)
        return work

    def _activation(self, rows: int, width: int, recomputed: str) -> Work:
        gates, work = 1 + self.shapes.model.gated_linear_unit, Work()
        work.include(
            self._passes(rows * width, gates + 1, 2 * gates + 1, 1), 1, self.shapes.model.recomputes(recomputed)
        )
        return work

    def _mlp(self, width: int) -> Work:
        width //= self.shapes.tp
        work = self._column_then_row((1 + self.shapes.model.gated_linear_unit) * width, width)
        work.include(self._activation(self.shapes.tokens, width, "mlp_act"))
        return work

    def _attention(self) -> Work:
        shapes, model, hardware, work = self.shapes, self.shapes.model, self.hardware, Work()
        length, peak, cp = shapes.seq_length, hardware.peak_flops(shapes.size), model.context_parallel_size
        vectors = 2 * shapes.tokens * (shapes.query + shapes.key) * shapes.size
        if shapes.unfused:
            scores = shapes.tokens * shapes.heads * length
            product = 2 * scores * model.kv_channels / (peak * hardware.gemm_efficiency)
            product += hardware.memory_seconds(scores * shapes.size + vectors / 2)
            passes = [
                a + b * bool(model.attention_dropout) for a, b in zip(_SOFTMAX_PASSES, _DROPOUT_PASSES, strict=True)
            ]
            forward, backward = (hardware.memory_seconds(count * scores * shapes.size, 2) for count in passes)
            mask = scores * hardware.dropout_ns * 1e-9 * bool(model.attention_dropout)
            work.add("attention", 2 * product + forward + mask, 4 * product + backward + mask)
        else:
            reach = min(model.window_size[0] + 1, length) if model.window_size else length
            keys = min(reach - reach**2 / (2 * length) + _FLASH_BLOCK[hardware.device] / 2, length)
            seconds = 4 * shapes.tokens * keys * shapes.query / (peak * hardware.attention_efficiency)
            seconds += hardware.memory_seconds(vectors, kernels=min(cp, 3))
            work.add("attention", seconds, _FLASH_BACKWARD * seconds)
        if cp > 1:
            nbytes = 2 * shapes.batch * length * shapes.key * shapes.size
            transfer = hardware.transfer_seconds("all_gather", nbytes, cp, shapes.tp)
            if shapes.unfused or model.window_size or model.attention_dropout:
                gather = transfer + hardware.memory_seconds(4 * nbytes, 4)
                work.add("CP", gather, 2 * gather)
            else:
                # A rank's own block is 1/cp of its scores. Half of its backward hides each collective there.
                own = seconds / cp if hardware.device == "cuda" else 0.0
                forward = max(transfer - own, 0) + hardware.memory_seconds(2 * vectors, 3)
                backward = 2 * max(transfer - _FLASH_BACKWARD * own / 2, 0)
                work.add("CP", forward, backward + hardware.memory_seconds(2 * nbytes + 3 * vectors, 10))
        return work

    def _moe(self) -> Work:
        shapes, model, hardware = self.shapes, self.shapes.model, self.hardware
        ep, etp, hidden, rows = (
            model.expert_model_parallel_size,
            model.expert_tensor_parallel_size,
            model.hidden_size,
            shapes.expert_rows,
        )
        width, experts = model.moe_ffn_hidden_size // etp, (model.num_moe_experts or 0) // ep
        work = self._activation(rows, width, "moe_act")
        for inputs, outputs in ((hidden, (1 + model.gated_linear_unit) * width), (width, hidden)):
            work.add("GEMMs", *(experts * seconds for seconds in self._linear(rows / experts, inputs, outputs)))
        sorts = 2 if ep * etp > 1 and experts > 1 else 1
        work.include(self._passes(rows * hidden, 4 * sorts, 4 * sorts + 1, _ROUTING_KERNELS))
        shared = Work()
        if model.moe_shared_expert_intermediate_size:
            shared = self._mlp(model.moe_shared_expert_intermediate_size)
            work.include(shared, 1, model.recomputes("shared_experts"))
        exchange = hardware.transfer_seconds("all_to_all", rows * hidden * shapes.size, ep * etp)
        counts = hardware.transfer_seconds("all_to_all", 0, ep * etp)
        exposed = [exchange + hardware.exposed_seconds(exchange, cover) for cover in (shared.forward, shared.backward)]
        work.add("EP", counts + exposed[0], exposed[1])
        if not model.sequence_parallel:
            gather = hardware.transfer_seconds("all_gather", shapes.tokens * hidden * shapes.size, shapes.tp)
            work.add("TP", gather, gather)
        return work

"""What one rank does and keeps for one micro-batch of a sublayer. A trace has no times: those depend on hardware."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from megatron_lite.architecture.kinds.attention import mean_visible_keys

FORWARD = "forward"
BACKWARD = "backward"
WEIGHT = "weight"

# How attention runs: in one kernel, as a loop of matrix products over blocks of the scores, or with all of them stored.
FLASH = "flash"
BLOCKS = "blocks"
UNFUSED = "unfused"


class Product(NamedTuple):
    """`times` products of `[m, k] @ [k, n]`."""

    m: int
    k: int
    n: int
    times: int = 1

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k * self.n * self.times


class Launch(NamedTuple):
    """One kernel.

    Attributes:
        phase: `FORWARD`, `BACKWARD` for the input's gradient, or `WEIGHT` for work that a schedule may defer.
        nbytes, weight_bytes: What it reads and writes of activations, and of parameters and their gradients.
        itemsize: Of its products' operands.
        experts: If it multiplies each of the rank's experts by its own rows, how many those are.
    """

    phase: str
    nbytes: int
    weight_bytes: int = 0
    products: tuple[Product, ...] = ()
    itemsize: int = 4
    experts: int = 0


class AttentionShape(NamedTuple):
    """One rank's causal attention, whose queries are 1/`cp` of each sequence. `size` is the bytes of an element.

    Under CP it `gathers` the keys and values, unless its caller brings the whole sequence's.
    """

    seq_length: int
    batch: int
    cp: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    size: int
    window: int | None
    kernel: str
    drops: bool
    gathers: bool = True
    ring: bool = False

    @property
    def tokens(self) -> int:
        return self.batch * self.seq_length // self.cp

    @property
    def flops(self) -> int:
        """As MFU counts them: two products, each done three times, over the keys that a query sees."""
        keys = mean_visible_keys(self.seq_length, self.window)
        return round(6 * self.tokens * keys * self.heads * (self.head_size + self.value_size))

    def scratch_bytes(self, device: str) -> int:
        """What its backward pass needs for a moment, beside the gradients that it returns."""
        if self.ring:
            return self._scratch_of_ring(device)
        total = 0
        if self.kernel == UNFUSED:
            total += 2 * self.tokens * self.heads * self.seq_length * max(self.size, 4)
        elif self.kernel == BLOCKS:  # It sums the gradients in fp32.
            keys = self.batch * self.seq_length * self.kv_heads * (self.head_size + self.value_size)
            total += (self.tokens * self.heads * self.head_size + keys) * max(self.size, 4)
        if self.cp > 1:
            of_one_head = self.batch * self.seq_length * self.head_size * self.size
            total += 4 * self.kv_heads * of_one_head
            if device == "cuda" and self.heads > self.kv_heads:
                # FlashAttention's backward holds dK and dV for each query head.
                total += 2 * self.heads * of_one_head
        return total

    @property
    def shard_elements(self) -> int:
        """Of this rank's own keys and values."""
        return self.tokens * self.kv_heads * (self.head_size + self.value_size)

    def _scratch_of_ring(self, device: str) -> int:
        """Two buffers of keys and values, two of their summed gradients, one hop's shares, and the queries' sum."""
        precise = max(self.size, 4)
        queries = self.tokens * self.heads * self.head_size
        total = self.shard_elements * (3 * self.size + 2 * precise) + queries * precise
        if device == "cuda" and self.heads > self.kv_heads:
            total += queries * self.size  # A tile's dK and dV for each query head.
        return total


def attention_kernel(device: str, *, fused: bool, drops: bool, capped: bool, ring: bool = False) -> str:
    """The way that `kernels.attention` takes on a device of this type."""
    if not fused or (drops and device != "cuda"):
        return BLOCKS if ring else UNFUSED
    return BLOCKS if capped and (device != "cuda" or drops or ring) else FLASH


class Attend(NamedTuple):
    """One pass of attention, with its own traffic under CP. Under recompute, backward has a forward pass too."""

    phase: str
    shape: AttentionShape
    is_gradient: bool


class Collective(NamedTuple):
    """One call among the rank's peers along `axes`, on a whole tensor of `nbytes`.

    Attributes:
        hidden_by: How many of the following steps run before anything waits for it.
        in_attention: Its time is a part of an `Attend`'s.
    """

    phase: str
    op: str
    axes: tuple[str, ...]
    nbytes: int
    hidden_by: int = 0
    in_attention: bool = False


TraceStep = Launch | Attend | Collective


@dataclass(frozen=True, kw_only=True)
class SublayerTrace:
    """Bytes are those of even expert loads.

    Attributes:
        saved: What forward leaves alive for backward. The input counts if it is kept, and the output likewise.
        deferred: What stays alive between the two backward passes, if the weights' pass was deferred.
        saved_by_experts, deferred_by_experts: The parts of those that grow with the rows that the rank's experts get.
        scratch: The most that is alive at any moment, beyond `saved`.
        shared: What it makes once a micro-batch for all layers like it, such as RoPE's angles.
        failure: Why the module could not run. The trace is then an estimate from its weights.
    """

    steps: tuple[TraceStep, ...]
    saved: int
    deferred: int
    scratch: int
    saved_by_experts: int = 0
    deferred_by_experts: int = 0
    shared: int = 0
    failure: str | None = None

    @property
    def collectives(self) -> list[Collective]:
        return [step for step in self.steps if isinstance(step, Collective)]

    @property
    def flops(self) -> int:
        """Of the matrix products, convolutions and attention in all passes."""
        total = 0
        for step in self.steps:
            if isinstance(step, Launch):
                total += sum(product.flops for product in step.products)
            elif isinstance(step, Attend) and step.phase == FORWARD:
                total += step.shape.flops
        return total

"""The one model of an H100 by which every contender's launches and transfers are priced.

Its rates are those of the planner's `h100-sxm` profile. They are stated again here so that tuning the planner cannot
move the benchmark. The launch cost, and the efficiencies of attention kernels other than cuDNN's, are assumptions.
"""

from __future__ import annotations

from dataclasses import dataclass

from benchmarks.cuda.activities import Launch, Transfer

RANKS_PER_NODE = 8


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """Efficiencies are the share of the 16-bit peak that arithmetic reaches. Bandwidths are of one direction."""

    peak_tflops: float = 989
    fp32_tflops: float = 67
    gemm_efficiency: float = 0.7
    cudnn_attention_efficiency: float = 0.48
    # Neither of these uses Hopper's own matrix instructions.
    flash_attention_efficiency: float = 0.32
    efficient_attention_efficiency: float = 0.18
    memory_gb_per_s: float = 2700
    launch_us: float = 2
    intra_node_gb_per_s: float = 360
    intra_node_latency_us: float = 10
    inter_node_gb_per_s: float = 45
    inter_node_latency_us: float = 20

    def launch_seconds(self, launch: Launch) -> float:
        seconds = self.launch_us * 1e-6
        work = launch.work
        if work is None:
            return seconds
        seconds += work.nbytes / (self.memory_gb_per_s * 1e9)
        if work.kind == "memory":
            return seconds
        if work.kind == "fp32_gemm":
            tflops = self.fp32_tflops * self.gemm_efficiency
        else:
            tflops = self.peak_tflops * getattr(self, f"{work.kind}_efficiency")
        return seconds + work.flops / (tflops * 1e12)

    def transfer_seconds(self, transfer: Transfer) -> float:
        latency_us = self.intra_node_latency_us
        gb_per_s = self.intra_node_gb_per_s
        if transfer.ports:
            latency_us = self.inter_node_latency_us
            gb_per_s = min(gb_per_s, transfer.ports * self.inter_node_gb_per_s)
        return latency_us * 1e-6 + max(transfer.sent, transfer.received) / (gb_per_s * 1e9)

    def describe(self) -> str:
        return (
            f"A launch takes {self.launch_us:g} us, plus its bytes at {self.memory_gb_per_s:g} GB/s, plus its FLOPs at "
            f"a share of {self.peak_tflops:g} TFLOP/s ({self.fp32_tflops:g} in fp32): {self.gemm_efficiency:.0%} for "
            f"GEMMs, {self.cudnn_attention_efficiency:.0%} for cuDNN's attention, "
            f"{self.flash_attention_efficiency:.0%} for FlashAttention-2 and "
            f"{self.efficient_attention_efficiency:.0%} for the memory-efficient kernel. A transfer takes "
            f"{self.intra_node_latency_us:g} us plus its bytes at {self.intra_node_gb_per_s:g} GB/s within a node of "
            f"{RANKS_PER_NODE}, and {self.inter_node_latency_us:g} us plus {self.inter_node_gb_per_s:g} GB/s a port "
            "between nodes. Kernels take turns, as do transfers on one kind of link; a transfer does not slow the "
            "kernel beside it, no cache helps, and other ranks are never late."
        )

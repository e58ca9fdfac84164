# A100 SXM 80GB, eight to a node on NVLink, each with a 200 Gb/s InfiniBand port.
# The GEMM efficiency is fitted to published runs.
name: A100 SXM 80GB
memory_gib: 72  # Of 79.2: CUDA's context and NCCL take about 3, and the allocator's gaps the rest.
peak_tflops: 312
fp32_tflops: 19.5
gemm_efficiency: 0.85
attention_efficiency: 0.6
memory_gb_per_s: 1700
multiprocessors: 108
kernel_latency_us: 5
overlap: 0.6
ranks_per_node: 8
intra_node_gb_per_s: 230
intra_node_latency_us: 10
inter_node_gb_per_s: 23
inter_node_latency_us: 20
offload_gb_per_s: 22  # PCIe 4, at half the default's rate.

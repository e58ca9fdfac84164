# H100 SXM 80GB, eight to a node on NVLink, each with a 400 Gb/s InfiniBand port.
# The two efficiencies and the overlap are fitted to published runs.
name: H100 SXM
memory_gib: 72  # Of 79.2: CUDA's context and NCCL take about 3, and the allocator's gaps the rest.
peak_tflops: 989
fp8_tflops: 1979
fp32_tflops: 67
gemm_efficiency: 0.7
attention_efficiency: 0.48
memory_gb_per_s: 2700
kernel_latency_us: 5
overlap: 0.75
ranks_per_node: 8
intra_node_gb_per_s: 360
intra_node_latency_us: 10
inter_node_gb_per_s: 45
inter_node_latency_us: 20

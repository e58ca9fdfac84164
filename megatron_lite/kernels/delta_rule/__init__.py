"""The kernels of a gated delta net: its causal convolution, the gated delta rule, and its gated norm."""

"""Linear layers in FP8, on torch's scaled matrix product."""

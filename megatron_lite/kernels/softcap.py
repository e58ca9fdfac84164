"""The soft cap of Gemma 2, cap * tanh(x / cap): the identity near 0, and never beyond the cap."""

from torch import Tensor


def check_softcap(cap: float | None) -> None:
    if cap is not None and not 0 < cap < float("inf"):
        raise ValueError(f"softcap is {cap}; give a positive number, or None for no cap")


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """A new tensor, which autograd can differentiate."""
    return (x / cap).tanh_() * cap


def soft_cap_slope(capped: Tensor, cap: float) -> Tensor:
    """The derivative of `soft_cap`, from its result."""
    return (capped / cap).square_().neg_().add_(1)

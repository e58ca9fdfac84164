"""The bytes that a part of a model needs for one micro-batch."""

from __future__ import annotations

from typing import NamedTuple

# Routing is never even. A rank's experts may get this many times their share of the tokens, in every layer at once.
EXPERT_LOAD_ALLOWED = 1.25


class Activations(NamedTuple):
    """Before full recompute.

    Attributes:
        saved: What forward keeps for backward, when expert loads are even.
        surplus: What it keeps beyond that on a rank whose experts are favoured.
        deferred: What is kept for a deferred weight pass, on such a rank and whatever is recomputed.
        scratch: The most that is needed for a moment.
        tables: What is made once for all the layers of a stage that need it, such as RoPE's angles: (name, bytes).
        offloaded: Of a stage, what waits in the host's memory, and is therefore not in `saved`.
    """

    saved: int = 0
    surplus: int = 0
    deferred: int = 0
    scratch: int = 0
    tables: tuple[tuple[object, int], ...] = ()
    offloaded: int = 0

    def then(self, other: Activations) -> Activations:
        """Of this part followed by the other."""
        return Activations(
            saved=self.saved + other.saved,
            surplus=self.surplus + other.surplus,
            deferred=self.deferred + other.deferred,
            scratch=max(self.scratch, other.scratch),
            tables=self.tables + other.tables,
            offloaded=self.offloaded + other.offloaded,
        )

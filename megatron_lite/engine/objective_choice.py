"""Which objective an engine trains with, and what cannot go with it."""

from __future__ import annotations

from megatron_lite.architecture.requirements import require
from megatron_lite.config import JobConfig
from megatron_lite.engine.objective import Objective, check_objective
from megatron_lite.errors import ConfigError


def choose_objective(job: JobConfig, given: Objective | None, *, has_own_loss: bool) -> Objective | None:
    """None stands for a loss of each token: the fused head's, or the user's own."""
    try:
        if given is not None:
            require(not has_own_loss, "`objective` and `loss` each say what to train for. Pass one of them.")
            check_objective(given, job.training.micro_batch_size)
            require(not job.model.label_smoothing, "An objective reads no --label-smoothing. Remove it.")
        if given is not None or has_own_loss:
            require(
                not job.model.mtp_num_layers,
                "Multi-token prediction trains the language model's head with cross-entropy, so it cannot go with a "
                "custom loss or head, or an objective. Add --mtp-num-layers 0.",
            )
            require(
                not job.objective.z_loss_coeff,
                "--z-loss-coeff belongs to the cross-entropy, which this run's loss replaces. Remove it.",
            )
    except ConfigError as error:
        raise error.on_all_ranks() from None
    return given

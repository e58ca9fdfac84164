"""Which objective an engine trains with: the one that its flags name, or the user's own."""

from __future__ import annotations

from megatron_lite.architecture.requirements import require
from megatron_lite.config import JobConfig
from megatron_lite.config.objective_checks import check_without_cross_entropy
from megatron_lite.engine.objective import Objective, check_objective
from megatron_lite.engine.preferences import DirectPreference, RewardModel
from megatron_lite.errors import ConfigError


def choose_objective(job: JobConfig, given: Objective | None, *, has_own_loss: bool) -> Objective | None:
    """None stands for a loss of each token: the fused head's, with or without a teacher, or the user's own."""
    name = job.objective.objective
    try:
        require(
            given is None or not has_own_loss, "`objective` and `loss` each say what to train for. Pass one of them."
        )
        require(
            name == "lm" or (given is None and not has_own_loss),
            f"--objective {name} says what to train for, and so does the `objective` or `loss` argument. Drop one.",
        )
        if given is not None:
            check_objective(given, job.training.micro_batch_size)
            check_without_cross_entropy(job, "an objective")
        if has_own_loss:
            check_without_cross_entropy(job, "a custom loss or head", allows_smoothing=True)
    except ConfigError as error:
        raise error.on_all_ranks() from None
    if name == "dpo":
        return DirectPreference(job.objective.dpo_beta)
    if name == "reward":
        return RewardModel()
    return given

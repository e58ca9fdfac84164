"""Checks the objective's flags against one another, and against the model and the data."""

from __future__ import annotations

from megatron_lite.architecture.option import check_ranges, flag_of
from megatron_lite.architecture.reach import REACH_SETTINGS
from megatron_lite.architecture.requirements import require
from megatron_lite.config.job import JobConfig
from megatron_lite.config.objective import ObjectiveConfig

_READ_BY = {
    "dpo_beta": "dpo",
    "reference_checkpoint": "dpo",
    "teacher_checkpoint": "distill",
    "distill_temperature": "distill",
    "distill_alpha": "distill",
}
_OTHER_DATA = ("data_path", "train_data_path", "data_args_path", "per_split_data_args_path", "sft_data_path")


def validate_objective(job: JobConfig) -> None:
    settings = job.objective
    name = settings.objective
    check_ranges(settings)
    for setting, reader in _READ_BY.items():
        require(
            name == reader or getattr(settings, setting) == getattr(ObjectiveConfig(), setting),
            f"{flag_of(setting)} is for --objective {reader}, but the objective is {name}. Add that, or drop it.",
        )
    require(
        name in ("lm", "reward") or not job.model.reward_head,
        f"--objective {name} needs a language model, but this is a reward model (--reward-head).",
    )
    if name == "distill":
        require(settings.teacher_checkpoint, "--objective distill needs a teacher. Give --teacher-checkpoint.")
        require(
            0 < settings.distill_alpha <= 1,
            f"--distill-alpha is {settings.distill_alpha:g}, but it is the teacher's share of the loss. Give more than "
            "0 and at most 1.",
        )
        require(
            settings.distill_alpha < 1 or not job.model.label_smoothing,
            "--label-smoothing has no effect while the loss is the teacher's alone. Lower --distill-alpha, or drop it.",
        )
    if name == "dpo":
        _check_reference_can_follow(job)
    if settings.reads_pairs:
        for setting in _OTHER_DATA:
            require(
                not getattr(job.data, setting),
                f"--objective {name} trains on pairs of replies, which {flag_of(setting)} does not give. Give records "
                "of prompt, chosen and rejected, as --preference-data-path.",
            )
        check_without_cross_entropy(job, f"--objective {name}")


def _check_reference_can_follow(job: JobConfig) -> None:
    """By their values, since the planner restates every setting in each phase. A longer limit changes no layer."""
    names = set(REACH_SETTINGS) - {"max_position_embeddings"}
    for phase in job.training.phases:
        require(
            all(phase.settings[name] == job.model.setting(name) for name in names & phase.settings.keys()),
            f"The phase {phase} changes RoPE or windows, which the reference would not follow. Set them at the start.",
        )


def check_without_cross_entropy(job: JobConfig, replacement: str, *, allows_smoothing: bool = False) -> None:
    """Refuse what belongs to the loss that `replacement` has taken the place of."""
    require(
        not job.model.mtp_num_layers,
        "Multi-token prediction trains the language model's head with cross-entropy, so it cannot go with "
        f"{replacement}. Add --mtp-num-layers 0.",
    )
    for flag, is_set in (
        ("--z-loss-coeff", job.objective.z_loss_coeff),
        ("--label-smoothing", job.model.label_smoothing and not allows_smoothing),
    ):
        require(not is_set, f"{flag} belongs to the cross-entropy, which {replacement} replaces. Drop it.")


def check_objective_fits_run(job: JobConfig) -> None:
    """For a run without a loss of the user's own, which might read any data and any head."""
    name = job.objective.objective
    require(
        job.objective.reads_pairs or not job.data.preference_data_path,
        f"--preference-data-path gives rejected replies too, which --objective {name} would learn from. Add "
        "--objective dpo or --objective reward.",
    )
    require(
        name == "reward" or not job.model.reward_head,
        "This is a reward model (--reward-head), which predicts no tokens. Add --objective reward.",
    )

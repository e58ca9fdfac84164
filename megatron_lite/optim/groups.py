"""How each logical tensor is trained: by which rule, at what rate, or not at all. The layout has no say in it."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import NamedTuple

from megatron_lite.config import OptimizerConfig
from megatron_lite.config.param_groups import parse_param_groups
from megatron_lite.layout import ParamSpec, Part

_ENDS = ("embedding.", "output_layer.", "head.", "score.")
_QK_NORMS = (".q_layernorm.", ".k_layernorm.")


class Treatment(NamedTuple):
    """What the weights of one parameter group have in common.

    Attributes:
        rule: Its name, or None for what is frozen.
        vocabulary: The rate is that of `--decoupled-lr`.
        weight_decay: None stands for `--weight-decay`, which a script may change between steps.
        first_step: The updates that the run had made when these weights were thawed.
    """

    rule: str | None
    vocabulary: bool = False
    lr_scale: float = 1.0
    weight_decay: float | None = None
    eps_scale: float = 1.0
    decay_scale: float = 1.0
    first_step: int = 0


FROZEN = Treatment(None)


def is_hidden_matrix(spec: ParamSpec, part: Part) -> bool:
    """Whether it multiplies activations between the embedding and the head. A convolution's taps do not."""
    is_at_an_end = spec.vocabulary or spec.tied or part.name.startswith(_ENDS)
    return len(part.shape) == 2 and not is_at_an_end and ".conv1d." not in part.name


class ParamGroups:
    """Of several `--param-group`s that set the same thing for a tensor, the last one wins.

    Args:
        width_ratio: Under muP, the model's width over the base model's.
    """

    def __init__(self, config: OptimizerConfig, *, width_ratio: float = 1.0) -> None:
        self._width_ratio = width_ratio
        self._config = config
        self._groups = parse_param_groups(config.param_group)

    def treatment(self, spec: ParamSpec, part: Part) -> Treatment:
        """Of one logical tensor of `spec`. An expert's `part` has its number in its name."""
        config = self._config
        if any(fnmatchcase(part.name, glob) for glob in config.freeze):
            return FROZEN
        settings = {}
        for group in self._groups:
            if fnmatchcase(part.name, group.glob):
                settings.update(group.settings)
        rule = settings.get("optimizer", config.optimizer)
        if config.has_matrix_rule and not self._suits_a_matrix_rule(spec, part):
            rule = "adam"
        decays = len(spec.parts[0].shape) > 1
        if config.apply_wd_to_qk_layernorm and any(norm in part.name for norm in _QK_NORMS):
            decays = True
        weight_decay = settings.get("weight_decay", None if decays else 0.0)
        treatment = Treatment(rule, spec.vocabulary, settings.get("lr_scale", 1.0), weight_decay)
        return self._under_mup(treatment, spec, part)

    def _under_mup(self, treatment: Treatment, spec: ParamSpec, part: Part) -> Treatment:
        """Muon's own scale follows the width already."""
        ratio = self._width_ratio
        # A custom head's outputs are not divided by the ratio, and an adapter's B reads only its rank.
        is_custom_head = len(part.shape) == 2 and part.name.startswith("head.")
        reads_the_width = is_custom_head or (is_hidden_matrix(spec, part) and ".lora_b." not in part.name)
        if treatment.rule == "adam" and reads_the_width:
            return treatment._replace(lr_scale=treatment.lr_scale / ratio, eps_scale=1 / ratio)
        if treatment.rule == "sgd" and not reads_the_width:
            # The decay is multiplied by the rate, and must not grow with it.
            return treatment._replace(lr_scale=treatment.lr_scale * ratio, decay_scale=1 / ratio)
        return treatment

    def _suits_a_matrix_rule(self, spec: ParamSpec, part: Part) -> bool:
        if self._config.moe_router_skip_muon and ".router." in part.name:
            return False
        return is_hidden_matrix(spec, part) and 0 not in part.shape

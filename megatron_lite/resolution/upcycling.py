"""`--moe-use-upcycling`: a dense model, read as the MoE that starts from it (arXiv 2410.07524).

Each MLP is cut into G along its width, and the cuts repeat until there are E experts. The G experts of one copy share a
router row, so a token takes whole copies. Nothing is converted ahead: a box of an expert is a box of the dense MLP.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.architecture.kinds.mlp import mlp_spec
from megatron_lite.architecture.kinds.moe import RouterSpec
from megatron_lite.architecture.model import model_spec
from megatron_lite.architecture.option import check_ranges
from megatron_lite.architecture.requirements import require, require_divides
from megatron_lite.checkpoint import find_checkpoint
from megatron_lite.config import CheckpointConfig, JobConfig, TransformerConfig, validate_model
from megatron_lite.layout import Box, Init, Layout, Part, Piece
from megatron_lite.models.inventory import logical_tensors
from megatron_lite.resolution.new_weights import tensor_shapes, without_numbers
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.storage import locate
from megatron_lite.tensor_parallel.initialize import initialize_piece

_FLAG = "--moe-use-upcycling"
_GRANULARITY = "--moe-upcycling-granularity"
# The job gives these settings, and those that start with `moe_`. The dense model gives the rest.
_MOE_SETTINGS = ("num_moe_experts", "add_router_bias")
_EXPERT_TENSOR = re.compile(r"(?P<mlp>.+)\.experts\.(?P<expert>\d+)\.(?P<tensor>linear_fc[12]\..+)")


def find_upcycled_run(config: CheckpointConfig, warn: Callable[[str], None]) -> WeightSource | None:
    """The MoE that this command has saved already, so that a requeue goes on with it whatever --load says."""
    if not (config.moe_use_upcycling and config.save and find_checkpoint(config.save)):
        return None
    if config.load and f"{locate(config.load).resolve()}/".startswith(f"{locate(config.save).resolve()}/"):
        return None  # That is an ordinary resume, or a rollback.
    run = WeightSource.of_run(config.save, warn)
    return run if run.metadata.model().num_moe_experts else None


def settle_upcycling(
    job: JobConfig, source: WeightSource | None, given: frozenset[str], *, resume: bool, notices: list[str]
) -> tuple[WeightSource | None, bool]:
    """The source that the run really starts from, and whether it resumes that."""
    check_ranges(job.checkpoint)
    granularity = job.checkpoint.moe_upcycling_granularity
    if not job.checkpoint.moe_use_upcycling:
        require(granularity == 1, f"{_GRANULARITY} needs {_FLAG}. Add that, or drop it.")
        return source, resume
    require(job.model.num_moe_experts, f"{_FLAG} needs --num-experts, the number of experts to make of each MLP.")
    if source is None:
        require(job.training.dry_run, f"{_FLAG} needs a dense model. Give --load or --pretrained-checkpoint.")
        return None, False

    dense = source.metadata.model()
    if model_spec(dense).has_experts:
        require(resume, f"{source.path} has experts already. Drop {_FLAG}, or give a dense model.")
        notices.append(f"{source.path} has its experts already, so {_FLAG} has nothing left to do.")
        return source, True
    moe = _moe_of(dense, job.model, granularity, given)
    weights = _UpcycledWeights(source, moe, granularity=granularity, seed=job.training.seed)
    notices += weights.notices()
    metadata = replace(source.metadata, architecture=moe.architecture(), optimizer=None)
    return replace(source, metadata=metadata, shapes=weights.shapes, read=weights.read, older=()), False


def _moe_of(
    dense: TransformerConfig, wanted: TransformerConfig, granularity: int, given: frozenset[str]
) -> TransformerConfig:
    """The dense model with the experts that are `wanted`. Any other difference is left for the usual check."""
    require(
        not dense.lora_rank,
        f"{_FLAG} cannot cut up a model with LoRA adapters. Export it with --format hf, which merges them, and start "
        "from that.",
    )
    require(
        not wanted.lora_rank,
        f"--lora-rank would freeze the random routers that {_FLAG} makes, and keep the experts copies of each other. "
        "Train the MoE in full first.",
    )
    require_divides(_GRANULARITY, granularity, "the dense model's --ffn-hidden-size", dense.ffn_hidden_size)
    width = dense.ffn_hidden_size // granularity
    require(
        "moe_ffn_hidden_size" not in given or wanted.moe_ffn_hidden_size == width,
        f"--moe-ffn-hidden-size is {wanted.moe_ffn_hidden_size}, but {_GRANULARITY} {granularity} makes experts of "
        f"{width} from MLPs of {dense.ffn_hidden_size}. Drop it, or change the granularity.",
    )
    moe = TransformerConfig(
        init_method_std=wanted.init_method_std,
        init_method=wanted.init_method,
        output_layer_init_method=wanted.output_layer_init_method,
    )
    moe.adopt_architecture(dense.architecture())
    for name, value in wanted.core_architecture().items():
        if name in _MOE_SETTINGS or name.startswith("moe_") or (name == "feed_forward" and value):
            moe.set_setting(name, value)
    moe.moe_ffn_hidden_size = width
    validate_model(moe, Layout())
    require(model_spec(moe).has_experts, f"--moe-layer-freq gives {_FLAG} no layer to make experts in. Change it.")

    # A token's choice must never fall within a copy: its experts tie, so rounding would decide.
    router = RouterSpec.of(moe)
    require_divides(_GRANULARITY, granularity, "--num-experts", router.experts)
    require_divides(_GRANULARITY, granularity, "--moe-router-topk", router.topk)
    if router.group_limit:
        group = router.experts // router.group_limit.groups
        require_divides(_GRANULARITY, granularity, "--num-experts / --moe-router-num-groups", group)
    return moe


def _weight_of_all_chosen(router: RouterSpec) -> float:
    """The sum of a token's routing weights while the logits are small, before the scaling factor."""
    if router.pre_softmax:
        return router.topk / router.experts
    if router.sigmoid and router.topk == 1:
        return 0.5
    return 1.0


def _factors(moe: TransformerConfig, granularity: int) -> dict[str, float]:
    """What the dense tensors are multiplied by, so that the layer's output keeps its size.

    Each cut gets only part of a token's weight. As in Megatron-LM, the matrices make up for that in equal parts.
    """
    router = RouterSpec.of(moe)
    mlp = mlp_spec(moe, moe.moe_ffn_hidden_size)
    chosen = _weight_of_all_chosen(router)
    degree = 3 if mlp.gated or mlp.activation == "squared_relu" else 2
    each = (granularity / chosen) ** (1 / degree)
    return {
        "linear_fc1": each,
        "linear_fc2.weight": each / router.scale,
        "linear_fc2.bias": 1 / (chosen * router.scale),  # Every cut has all of it.
    }


class _Cut(NamedTuple):
    """An expert's tensor is `factor` times the box of a dense one that begins at `start`."""

    dense_name: str
    start: tuple[int, ...]
    factor: float


class _UpcycledWeights:
    """Gives `shapes` and `read` to a `WeightSource`. Every value follows from its global coordinates."""

    def __init__(self, dense: WeightSource, moe: TransformerConfig, *, granularity: int, seed: int) -> None:
        self._dense = dense
        self._moe = moe
        self._granularity = granularity
        self._seed = seed
        self._cuts: dict[str, _Cut] = {}
        self._new: dict[str, Part] = {}
        factors = _factors(moe, granularity)
        had = tensor_shapes(dense.metadata.model())
        parts = logical_tensors(moe)
        for part in parts:
            if match := _EXPERT_TENSOR.fullmatch(part.name):
                self._cuts[part.name] = self._cut(part, match, factors)
            elif part.name not in had:
                # A shared expert adds nothing until it has learnt something.
                is_output = ".shared_experts.linear_fc2." in part.name
                self._new[part.name] = replace(part, init=Init()) if is_output else part

        # Any other stored tensor stays in sight, to be loaded or refused.
        used_up = {cut.dense_name for cut in self._cuts.values()}
        self.shapes = {
            name: shape
            for name, shape in dense.shapes.items()
            if name not in used_up and not name.startswith("optimizer.")
        }
        self.shapes |= {part.name: part.shape for part in parts}

    def _cut(self, part: Part, match: re.Match[str], factors: dict[str, float]) -> _Cut:
        dense_name = f"{match['mlp']}.{match['tensor']}"
        require(
            dense_name in self._dense.shapes,
            f"{_FLAG} makes experts only of the built-in MLP, but {self._dense.path} has no {dense_name}. Keep that "
            "layer as it is, with --feed-forward.",
        )
        place = int(match["expert"]) % self._granularity
        whole = self._dense.shapes[dense_name]
        start = tuple(0 if size == full else place * size for size, full in zip(part.shape, whole, strict=True))
        factor = factors["linear_fc1" if match["tensor"].startswith("linear_fc1") else match["tensor"]]
        return _Cut(dense_name, start, factor)

    def notices(self) -> list[str]:
        moe = self._moe
        experts = moe.num_moe_experts or 0
        made = (
            f"Upcycling {self._dense.path}: in {len(model_spec(moe).moe_layers)} layer(s), the MLP becomes "
            f"{experts // self._granularity} copies of {self._granularity} expert(s) of width "
            f"{moe.moe_ffn_hidden_size}. The run starts at iteration 0, with a fresh optimizer."
        )
        names = ", ".join(without_numbers(self._new))
        new = f"{len(self._new):,} new tensor(s) start from their initial values: {names}."
        if moe.moe_shared_expert_intermediate_size:
            new += " The shared experts' output starts at zero."
        return [made, new]

    def read(self, name: str, box: Box | None = None, *, out: Tensor | None = None) -> Tensor:
        if name not in self._cuts and name not in self._new:
            return self._dense.read(name, box, out=out)
        box = box or Box.whole(self.shapes[name])
        if out is None:
            out = torch.empty(box.shape, dtype=torch.float64, device="cpu")
        if name in self._new:
            return out.copy_(self._initial_values(self._new[name], box, out.dtype))
        cut = self._cuts[name]
        dense_box = box.at([first + offset for first, offset in zip(box.start, cut.start, strict=True)])
        return self._dense.read(cut.dense_name, dense_box, out=out).mul_(cut.factor)

    def _initial_values(self, part: Part, box: Box, dtype: torch.dtype) -> Tensor:
        """Those of a model that starts from nothing, but that a copy's experts all take its first router row."""
        is_router = part.name.endswith(".router.weight")
        drawn = box.along(0, 0, part.shape[0]) if is_router else box
        values = torch.empty(drawn.shape, dtype=dtype, device="cpu")
        initialize_piece(values, Piece(part, drawn, Box.whole(drawn.shape), owner=True), self._seed)
        if is_router:
            return values[:: self._granularity].repeat_interleave(self._granularity, dim=0)[box.slices[0]]
        return values

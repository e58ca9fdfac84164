"""A checkpoint to a quantised folder, holding one layer at a time.

Layers run in float64. Rounding with error compensation is chaotic, so in fp32 the order of a sum, and with it the
layout, would change the codes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from megatron_lite import parallel_state
from megatron_lite.architecture.model import model_spec
from megatron_lite.comm import ParallelContext
from megatron_lite.config import TransformerConfig, validate_model, validate_sequence
from megatron_lite.convert.compressed.schemes import SCHEMES, Scheme
from megatron_lite.convert.compressed.writer import CompressedWriter
from megatron_lite.convert.export_options import FLOAT_DTYPES
from megatron_lite.convert.progress import progress_bar
from megatron_lite.convert.stored_model import StoredModel
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.inference.model import as_list, check_count, check_tokens
from megatron_lite.models import GPTModel
from megatron_lite.models.build import build_chunk
from megatron_lite.models.mtp import is_mtp_tensor
from megatron_lite.models.omissions import describe_names
from megatron_lite.models.reward_head import no_logits
from megatron_lite.quantization.layer import LayerQuantizer, SiteReport
from megatron_lite.quantization.output import Output
from megatron_lite.quantization.report import LayerReport, Report
from megatron_lite.quantization.sites import check_quantizable
from megatron_lite.quantization.statistics import calibrate
from megatron_lite.quantization.text import LEAST_TOKENS, cut_windows
from megatron_lite.quantization.weights import Weights
from megatron_lite.storage import StrLocation
from megatron_lite.tensor_parallel import Scope
from megatron_lite.transformer import ParallelTransformerLayer

Module = TypeVar("Module", bound=nn.Module)

# The sizes that inference engines have kernels for.
GROUP_SIZES = (128, 64, 32)
_WINDOW = 512
_BATCH_TOKENS = 1024
_SMOOTHING_ERROR = 1e-6


@dataclass(frozen=True)
class QuantizeOptions:
    """The choices of `megatron-lite quantize`.

    Attributes:
        scheme: "w8a8", "w8a8-static", "w4a16" or "fp8".
        shift: Move offsets from the activations into biases, where the model has them.
        smooth: Move scales from the activations into the weights.
        group_size: For w4a16: 128, 64 or 32. Default: the largest that divides the model.
        dtype: Of scales and of all that is not quantised. Default: the model's.
        seq_length: Tokens in a window. Default: 512, or the model's length if that is less.
        calibration_tokens, eval_tokens: How much of the text to calibrate on, and to score for the report.
    """

    scheme: str
    shift: bool = True
    smooth: bool = True
    group_size: int | None = None
    dtype: str | None = None
    seq_length: int | None = None
    calibration_tokens: int = 16384
    eval_tokens: int = 4096


def _scheme_named(name: str) -> Scheme:
    if name not in SCHEMES:
        raise ConfigError(f"There is no --scheme {name}. Choose from {', '.join(SCHEMES)}.")
    return SCHEMES[name]


def choose_scheme(options: QuantizeOptions, shapes: dict[str, tuple[int, ...]]) -> Scheme:
    scheme = _scheme_named(options.scheme)
    widths = {name: shape[1] for name, shape in shapes.items() if ".linear_" in name and len(shape) == 2}
    is_grouped = scheme.weights.strategy == "group"
    if not is_grouped:
        if options.group_size is not None:
            raise ConfigError(f"--scheme {options.scheme} has no groups. Drop --group-size.")
        sizes: Sequence[int] = [4 if any(".experts." in name for name in widths) else 1]  # Experts' codes are packed.
    elif options.group_size not in (None, *GROUP_SIZES):
        raise ConfigError(f"--group-size is {options.group_size}, but engines take only {GROUP_SIZES}.")
    else:
        sizes = [options.group_size] if options.group_size else GROUP_SIZES
    for size in sizes:
        if not (misfits := [name for name, width in widths.items() if width % size]):
            return replace(scheme, weights=replace(scheme.weights, group_size=size)) if is_grouped else scheme
    way_out = "Drop --group-size" if options.group_size else "Use --scheme w8a8 or fp8"
    raise ConfigError(
        f"{misfits[0]} has {widths[misfits[0]]} input channels, which no group size of {', '.join(map(str, sizes))} "
        f"divides. {way_out}."
    )


def _window(options: QuantizeOptions, config: TransformerConfig, context: ParallelContext) -> int:
    for flag, value, least in (
        ("--seq-length", options.seq_length, 1),
        ("--calibration-tokens", options.calibration_tokens, LEAST_TOKENS),
        ("--eval-tokens", options.eval_tokens, 1),
    ):
        if value is not None:
            check_count(value, flag, least)
    length = options.seq_length or min(_WINDOW, config.max_position_embeddings or _WINDOW)
    validate_sequence(config, context.layout, length)
    return length


class _Model:
    """Builds the parts of a stored model as they are needed."""

    def __init__(self, stored: StoredModel, context: ParallelContext) -> None:
        layout = context.layout
        if layout.world_size != layout.tp or layout.etp != layout.tp:
            raise ConfigError(f"Quantisation splits layers by tensor parallelism alone, but the layout is {layout}.")
        self._stored = stored
        self._scope = Scope(context, seed=0)
        self.config = copy.copy(stored.config)
        self.config.set_layout(layout)
        self.config.params_dtype = "float64"
        self.config.perform_initialization = False
        validate_model(self.config, layout)
        check_quantizable(model_spec(self.config).distinct_layers)

    def _loaded(self, module: Module) -> Module:
        Weights(module, self._scope.context).load(self._stored.read_into)
        return module.requires_grad_(False).eval()

    def layer(self, index: int) -> ParallelTransformerLayer:
        (layer,) = build_chunk(self.config, self._scope.context, range(index, index + 1)).decoder.layers
        return self._loaded(cast(ParallelTransformerLayer, layer))

    def _end(self, *, first: bool) -> GPTModel:
        return self._loaded(build_chunk(self.config, self._scope.context, range(0), embedding=first, head=not first))

    def _batches(self, windows: Tensor) -> Sequence[Tensor]:
        return windows.to(self._scope.context.device).split(max(_BATCH_TOKENS // (windows.shape[1] - 1), 1))

    def embed(self, *texts: Tensor) -> list[list[Tensor]]:
        embedding = self._end(first=True)
        return [[embedding(ids[:, :-1]) for ids in self._batches(windows)] for windows in texts]

    def perplexities(self, windows: Tensor, *streams: list[Tensor]) -> list[float]:
        end = self._end(first=False)
        found = []
        assert end.output_layer is not None, "the last part has the head"
        for stream in streams:
            total = 0.0
            for ids, hidden in zip(self._batches(windows), stream, strict=True):
                labels = ids[:, 1:].t().contiguous()
                total += float(end.output_layer.loss(end.decoder(hidden), labels, torch.ones_like(labels))[0])
            found.append(math.exp(min(total / windows[:, 1:].numel(), 700)))
        return found


def _relative_error(got: list[Tensor], expected: list[Tensor]) -> float:
    ratios = [
        (a - b).square().sum(-1) / b.square().sum(-1).clamp(min=1e-30) for a, b in zip(got, expected, strict=False)
    ]
    return float(torch.cat([ratio.flatten() for ratio in ratios]).mean().sqrt())


def _check_unchanged(layer: ParallelTransformerLayer, hidden: Tensor, expected: Tensor) -> None:
    """Smoothing moves scales between weights. If a layer's sites were stated wrongly, that would be another model."""
    if _relative_error([layer(hidden[:, :1])], [expected[:, :1]]) > _SMOOTHING_ERROR:
        raise ConfigError(f"Smoothing changes what {layer.scope.name} computes. Add --no-shift --no-smooth.")


@torch.no_grad()
def quantize_checkpoint(
    source: StoredModel | StrLocation,
    dest: StrLocation,
    tokens: Sequence[int],
    options: QuantizeOptions,
    *,
    eval_tokens: Sequence[int] | None = None,
    context: ParallelContext | None = None,
    progress: bool = False,
    leave_out: Sequence[str] = (),
) -> Report:
    """Write a compressed-tensors folder. Every rank calls this, and rank 0 writes.

    The report's notes name each reader that will compute something else.

    Args:
        source: A --save folder (its newest checkpoint) or one iter_* folder, as a path or a URL.
        dest: A new or empty folder. It appears whole, or not at all.
        tokens: The ids of the calibration text.
        options: The scheme and other choices.
        eval_tokens: For the report's perplexities. Default: the end of `tokens`, which calibration then leaves out.
        context: Ranks that split each layer by tensor parallelism alone. Default: `parallel_state`'s.
        progress: Show a bar.
        leave_out: Globs such as "head.*". A stored tensor that the model has no place for must match one.

    Example:
        report = quantize_checkpoint("runs/first", "first-int8", tokenizer.encode(text), QuantizeOptions("w8a8"))
        print(report.as_text())
    """
    if not isinstance(options, QuantizeOptions):
        raise ConfigError(f"`options` is a {type(options).__name__}. Give a QuantizeOptions.")
    if options.dtype not in (None, "float64", *FLOAT_DTYPES):
        raise ConfigError(f"There is no --dtype {options.dtype}. Choose from {', '.join(FLOAT_DTYPES)}.")
    tokens = as_list(tokens)
    if eval_tokens is not None:
        eval_tokens = as_list(eval_tokens)
    context = context or parallel_state.get_context()
    stored = source if isinstance(source, StoredModel) else StoredModel(source, leave_out=leave_out)
    if stored.config.reward_head:
        raise no_logits(str(stored.checkpoint.path))
    left_out = [name for name in stored.shapes if is_mtp_tensor(name)]
    if left_out:
        stored = stored.without_mtp()
    model = _Model(stored, context)
    scheme = choose_scheme(options, stored.shapes)
    writer = CompressedWriter(stored, scheme, options.dtype)
    length = _window(options, model.config, context)
    check_tokens([*tokens, *(eval_tokens or ())], model.config)
    seen, scored = cut_windows(tokens, eval_tokens, length, options.calibration_tokens, options.eval_tokens)
    notes = writer.notices()
    if left_out:
        notes.append(f"The output has no multi-token prediction, and lacks {describe_names(left_out)}.")
    report = Report(options.scheme, scheme.weights.group_size, len(seen) * length, len(scored) * length, notes)

    with (
        Output(dest, writer, context) as output,
        progress_bar(model.config.num_layers, "Quantising", unit=" layers", show=progress and context.rank == 0) as bar,
    ):
        calibration, exact = model.embed(seen, scored)
        rounded = exact
        for index in range(model.config.num_layers):
            layer = model.layer(index)
            statistics, calibration = calibrate(layer, calibration)
            if not all(hidden.isfinite().all() for hidden in calibration):
                raise CheckpointError(f"Layer {index} gives values that are not finite. Try an earlier checkpoint.")
            probe = exact[:1]
            exact = [layer(hidden) for hidden in exact]
            quantizer = LayerQuantizer(layer, statistics, scheme)
            sites = quantizer.smooth(writer.names, shift=options.shift, smooth=options.smooth)
            _check_unchanged(layer, probe[0], exact[0])
            output.add(quantizer.round(writer.dtype))
            rounded = quantizer.simulate(rounded)
            errors = _relative_error(quantizer.simulate(probe), exact), _relative_error(rounded, exact)
            report.layers.append(LayerReport(*errors, sites))
            del layer, statistics, quantizer
            bar.update()
        report.perplexity_before, report.perplexity_after = model.perplexities(scored, exact, rounded)
        output.commit(report)
    return report


@torch.no_grad()
def shift_and_smooth(model: GPTModel, ids: Tensor, scheme: str = "w8a8") -> list[SiteReport]:
    """Fold shifts and scales into a model in memory. Nothing is rounded, so it computes what it did.

    Args:
        model: In evaluation mode, without adapters, and whole but for tensor and sequence parallelism.
        ids: The calibration text, `[b, s]`.
        scheme: The one of `QuantizeOptions` whose rounding the scales should suit.
    """
    formats = _scheme_named(scheme)
    layout = model.scope.context.layout
    if model.training or model.embedding is None or model.config.lora_rank or layout.pp * layout.cp * layout.ep > 1:
        raise ConfigError("shift_and_smooth needs a model in eval() mode, with no LoRA, PP, CP or EP.")
    check_quantizable(model_spec(model.config).distinct_layers)
    batches = [model.embedding(ids, model.new_frame(ids.shape[1], len(ids), ids.device))]
    reports = []
    for index in range(len(model.decoder.layers)):
        layer = model.decoder._get_layer(index)
        statistics, batches = calibrate(layer, batches, with_gram=False)
        quantizer = LayerQuantizer(layer, statistics, formats)
        reports += quantizer.smooth(quantizer.weights.shapes)
    return reports

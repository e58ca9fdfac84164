"""The layers of one pipeline stage."""

from __future__ import annotations

from functools import partial
from itertools import islice
from typing import cast

import torch
from torch import Tensor, nn

from megatron_lite import rng
from megatron_lite.architecture.model import HeadSpec
from megatron_lite.comm import autograd
from megatron_lite.config import TransformerConfig, plan_pipeline, validate_model
from megatron_lite.config.layer_runs import LayerRun, layer_runs
from megatron_lite.tensor_parallel import Scope
from megatron_lite.transformer.frame import Frame, FramedModule
from megatron_lite.transformer.layer import ParallelTransformerLayer
from megatron_lite.transformer.mixers.attention import AttnMaskType
from megatron_lite.transformer.norm import Norm
from megatron_lite.transformer.offload import OffloadedRun
from megatron_lite.transformer.recompute import maybe_recompute


class ParallelTransformerBlock(FramedModule):
    """This stage's layers, and the final norm if `post_process`: `[s, b, h] -> [s, b, h]`.

    `layers` gives the global, 0-based layers to hold. By default they are this pipeline rank's even
    share, in its chunk `vp_stage`. Without `pre_process` the input may come from `set_input_tensor`.
    """

    def __init__(
        self,
        config: TransformerConfig,
        self_attn_mask_type: AttnMaskType | str = AttnMaskType.padding,
        post_layer_norm: bool = True,
        pre_process: bool = True,
        post_process: bool = True,
        *,
        vp_stage: int | None = None,
        layers: range | None = None,
        scope: Scope | None = None,
    ) -> None:
        super().__init__(config, scope or Scope.default(config))
        scope = self.scope
        layout = self.scope.context.layout
        validate_model(config, layout)
        if layers is None:
            plan = plan_pipeline(config, layout.pp, with_ends=False)
            layers = plan.stages[plan.stages_of(scope.context.coordinates.pp)[vp_stage or 0]]
        self.pre_process = pre_process
        self.post_process = post_process
        self.input_tensor: Tensor | None = None
        self.num_layers_per_pipeline_rank = len(layers)
        self.checkpoint_core_attention = config.recomputes("core_attn")
        self.layers = nn.ModuleList()
        for index in layers:
            inner = scope.child(f"layers.{index}")
            # An ordinary module inside a layer draws from torch's generator, and must start the same on any rank.
            with rng.seeded_generator(rng.derive_key(inner.seed, "init", inner.name), torch.device("cpu")):
                self.layers.append(ParallelTransformerLayer(config, index + 1, self_attn_mask_type, scope=inner))
        self.final_layernorm = None
        if post_process and post_layer_norm:
            self.final_layernorm = Norm(
                config,
                config.hidden_size,
                partial=self.sequence_parallel,
                scope=scope.child("final_layernorm"),
                spec=HeadSpec.of(config).norm,
            )
        self._runs = layer_runs(config, len(layers))
        self._distribute_inputs = bool(config.distribute_saved_activations) and not self.sequence_parallel

    def _get_layer(self, index: int) -> ParallelTransformerLayer:
        return cast(ParallelTransformerLayer, self.layers[index])

    def set_input_tensor(self, input_tensor: Tensor | list[Tensor | None] | None) -> None:
        """Megatron-LM's schedules pass a list of one."""
        self.input_tensor = input_tensor[0] if isinstance(input_tensor, list) else input_tensor

    def forward(
        self, hidden_states: Tensor | None, attention_mask: Tensor | None = None, *, frame: Frame | None = None
    ) -> Tensor:
        if not self.pre_process and self.input_tensor is not None:
            hidden_states = self.input_tensor
        if hidden_states is None:
            raise ValueError("This block has no input. Pass hidden_states, or call set_input_tensor first.")
        frame = frame or self.frame_for(hidden_states, attention_mask)
        leaving = None
        for run in self._runs:
            before = leaving
            leaving = None
            if run.offloaded and torch.is_grad_enabled():
                leaving = OffloadedRun(hidden_states.device)
                with leaving.collecting():
                    hidden_states = self._run(run, frame, hidden_states)
                if hidden_states.requires_grad:
                    leaving.start_leaving([self.layers[index] for index in run.layers])
                else:  # Nothing so far trains, so backward will not come here.
                    leaving = None
            else:
                hidden_states = self._run(run, frame, hidden_states)
            if before is not None:
                before.finish_leaving(hidden_states)
        return hidden_states if self.final_layernorm is None else self.final_layernorm(hidden_states)

    def _run(self, run: LayerRun, frame: Frame, hidden_states: Tensor) -> Tensor:
        split = run.recomputed and self._distribute_inputs
        if split:
            hidden_states = autograd.scatter_to(hidden_states, self.scope.context.group("tp"))
        return maybe_recompute(run.recomputed, partial(self._run_layers, run.layers, frame, split), hidden_states)

    def _run_layers(self, run: range, frame: Frame, split: bool, hidden_states: Tensor) -> Tensor:
        if split:
            hidden_states = autograd.gather_from(hidden_states, self.scope.context.group("tp"))
        for layer in islice(self.layers, run.start, run.stop):
            hidden_states = layer(hidden_states, frame=frame)
        return hidden_states

"""The one place where the product builds a model: for training, inference, resharding, quantisation and planning."""

from __future__ import annotations

from megatron_lite.comm import ParallelContext
from megatron_lite.config import PipelinePlan, TransformerConfig, plan_pipeline
from megatron_lite.models.gpt import GPTModel
from megatron_lite.tensor_parallel import Scope


def build_chunk(
    config: TransformerConfig,
    context: ParallelContext,
    layers: range,
    *,
    embedding: bool = False,
    head: bool = False,
    seed: int = 0,
    hollow: bool = False,
    first_chunk: GPTModel | None = None,
) -> GPTModel:
    """This rank's share of some consecutive `layers`, with the `embedding` before them or the `head` after."""
    scope = Scope(context, seed, hollow=hollow)
    return GPTModel(
        config, pre_process=embedding, post_process=head, layers=layers, scope=scope, first_chunk=first_chunk
    )


def build_stages(
    config: TransformerConfig,
    context: ParallelContext,
    plan: PipelinePlan | None = None,
    *,
    seed: int = 0,
    hollow: bool = False,
) -> dict[int, GPTModel]:
    """This rank's chunks, by virtual stage. With no pipeline, stage 0 is the whole model.

    With `hollow`, the matrices have no memory until `distribute` has shared them out.
    """
    plan = plan or plan_pipeline(config, context.layout.pp)
    last = len(plan.stages) - 1
    chunks: dict[int, GPTModel] = {}
    for stage in plan.stages_of(context.coordinates.pp):
        chunks[stage] = build_chunk(
            config,
            context,
            plan.stages[stage],
            embedding=stage == 0,
            head=stage == last,
            seed=seed,
            hollow=hollow,
            first_chunk=chunks.get(0),
        )
    return chunks

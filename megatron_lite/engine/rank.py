"""One rank's model, optimizer and pipeline, behind `train_step`, `eval_step` and `save`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from megatron_lite import readback, rng
from megatron_lite.architecture.mup import width_ratio
from megatron_lite.checkpoint import DamagedCheckpointError, Saver, Shard
from megatron_lite.comm import ParallelContext
from megatron_lite.config import BatchSchedule, JobConfig, plan_pipeline, validate_batch, validate_sequence
from megatron_lite.config.phases import largest_phase, phase_settings_of, set_phase_settings
from megatron_lite.data.digests import Digest
from megatron_lite.engine.batch import GlobalBatch, LocalBatch, load_batch, without_loss_inputs
from megatron_lite.engine.distillation import DistillationPasses, TeacherPasses
from megatron_lite.engine.load_history import EXPERT_LOADS, LoadHistory, restore_load_history
from megatron_lite.engine.loading import load_state
from megatron_lite.engine.objective import Objective, check_temperature
from megatron_lite.engine.objective_choice import choose_objective
from megatron_lite.engine.objective_passes import LogProbPasses, ObjectivePasses
from megatron_lite.engine.passes import HeadBuilder, Loss, StepPasses
from megatron_lite.engine.replicas import check_replicas
from megatron_lite.engine.result import StepResult
from megatron_lite.engine.spike_guard import GRADIENT_NORMS, SpikeGuard, restore_spike_guard
from megatron_lite.engine.state import TrainingState
from megatron_lite.engine.tensor_checks import check_no_new_parameters, check_tensors, fp8_tile_notices
from megatron_lite.engine.thawing import FIRST_STEPS, first_steps
from megatron_lite.engine.warm_up import warm_up
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.fp8.weights import steady_weights
from megatron_lite.layout import ParamSpec
from megatron_lite.models.build import build_stages
from megatron_lite.models.distribution import distribute
from megatron_lite.models.freezing import freeze
from megatron_lite.models.lora import adapters_off
from megatron_lite.models.stored import TOKENIZER_FOLDER, Metadata
from megatron_lite.notices import notify
from megatron_lite.optim import GradientReducer, LearningRate, LossScale, Optimizer
from megatron_lite.optim.residency import Residency
from megatron_lite.pipeline import run_program
from megatron_lite.process import keep_large_blocks
from megatron_lite.resolution.changes import DATASETS, PHASES, changed_settings, run_settings
from megatron_lite.resolution.globs import check_globs
from megatron_lite.resolution.job import ResolvedJob
from megatron_lite.resolution.second_model import describe_record, resolve_second_job
from megatron_lite.resolution.weight_source import WeightSource
from megatron_lite.schedule.lowering import rank_program
from megatron_lite.storage import Location, StrLocation
from megatron_lite.tensor_parallel import sharded_tensors
from megatron_lite.transformer import Router

SomePasses = TypeVar("SomePasses", bound=StepPasses)


class RankEngine:
    """One rank's share of a resolved job. `training.Engine` is this, built from flags.

    Every rank builds one from the same job, and calls its methods together with the same batches.

    Attributes:
        job: The engine's own copy of the settings. Nothing here changes it, but a script may: for instance
            `job.optimizer.clip_grad`, between two steps.
        residency: Under ZeRO-2 and -3, what gathers and frees the layers' buckets.
        run_record: Is saved as `Metadata.run`.
        second: The frozen engine of DPO's reference or of a teacher, if the objective needs one.
        source: What the weights were last loaded from.
        trainable: False if it holds weights only, with no gradients and no optimizer state.
        votes: Asked on each rank in each step. `StepResult.votes` gives all ranks the counts, for no extra collective.
            Every rank must have the same names.
    """

    def __init__(
        self,
        resolved: ResolvedJob,
        *,
        context: ParallelContext,
        loss: Loss | None = None,
        head: HeadBuilder | None = None,
        trainable: bool = True,
        objective: Objective | None = None,
    ) -> None:
        job = copy.deepcopy(resolved.job)
        self._objective = choose_objective(job, objective, has_own_loss=loss is not None or head is not None)
        self.job = job
        self.context = context
        self.tokenizer = resolved.tokenizer
        self.trainable = trainable
        self.iteration = 0
        self.consumed_samples = 0
        self._loss = loss
        self._origin: dict[str, Any] = {}
        self.run_record: dict[str, Any] = {}
        self._digests = resolved.digests
        self._planned_history = resolved.course.history.to_json() if resolved.course else None
        self._loaded_history: Any = None
        self._has_stepped = False
        self._has_custom_head = head is not None
        self._adapters_are_off = False
        self._is_on_host = False
        layout = context.layout
        device = context.device

        largest = largest_phase(job)
        self.plan = plan_pipeline(largest.model, layout.pp, largest.training.seq_length or 0)
        settings = job.optimizer
        hollow = settings.zero_level == 3
        self._chunks = build_stages(job.model, context, self.plan, seed=job.training.seed, hollow=hollow)
        self._model = nn.ModuleList(self._chunks.values()).to(device)
        for chunk in self._chunks.values():
            if head is not None:
                chunk.replace_head(head)
        self._freeze(has_custom_head=head is not None)
        if not trainable:
            self._model.requires_grad_(False)
        tensors = [pair for chunk in self._chunks.values() for pair in sharded_tensors(chunk)]
        check_tensors(list(self._chunks.values()), tensors, context)
        self._notify(*fp8_tile_notices(job.model, (spec for spec, _ in tensors), layout))
        distribution = distribute(self._chunks, context, settings)
        buckets = distribution.buckets
        wire_dtype = torch.bfloat16 if settings.grad_reduce_in_bf16 else None
        self._reducer = GradientReducer(buckets, overlap=settings.overlap_grad_reduce, wire_dtype=wire_dtype)
        self.residency: Residency | None = None
        if distribution.units:
            prefetch = settings.overlap_param_gather is not False
            self.residency = Residency(distribution.units, self._reducer, prefetch=prefetch)
        if context.world.device.type == "cuda":
            warm_up(job, context, [*distribution.frozen, *buckets], ring=self.plan.wraps_round)
        self.optimizer = Optimizer(
            buckets, settings, device, use_apex=job.model.use_apex, width_ratio=width_ratio(job.model)
        )
        self._fixed = distribution.fixed
        self.state = TrainingState(context, self.optimizer, self._fixed, frozen=distribution.frozen)
        self._loss_scale = LossScale(settings, fp16=job.model.dtype_name == "float16", device=device)
        self._learning_rate = LearningRate(settings, job.training, BatchSchedule(job.training, layout.dp).full_size)
        self._routers = [module for module in self._model.modules() if isinstance(module, Router)]
        self._load_history = LoadHistory.of(job.model, context)
        self._spike_guard = SpikeGuard.of(settings, device)
        self._outside_layers = self._wait_layer_by_layer()
        self._tensors = tensors
        self.saver = Saver(context.world)
        self.votes: dict[str, Callable[[], bool]] = {}
        self.source: WeightSource | None = None
        if resolved.source:
            self._load_newest_whole(resolved.source, resume=resolved.resume)
        if job.checkpoint.async_save and trainable and device.type != "meta":
            self.saver.reserve(self._shards(optimizer=job.checkpoint.save_optim))
        second = resolve_second_job(job, with_weights=device.type != "meta")
        self.second = None if second is None else RankEngine(second, context=context, trainable=False)

    def _freeze(self, *, has_custom_head: bool) -> None:
        settings = self.job.optimizer
        if not settings.freeze and not settings.param_group:
            return
        head: list[str] = []
        if has_custom_head:  # Only the last stage knows its names.
            heads = [chunk.head for chunk in self._chunks.values() if chunk.head is not None]
            own = [f"head.{name}" for module in heads for name, _ in module.named_parameters()]
            head = [name for names in self.context.group("pp").all_gather_json(own) for name in names]
        try:
            check_globs(self.job, head)
        except ConfigError as error:
            raise error.on_all_ranks() from None
        for chunk in self._chunks.values():
            freeze(chunk, settings.freeze)

    def _load_newest_whole(self, source: WeightSource, *, resume: bool) -> None:
        while self.source is None:
            try:
                self._load(source, progress=resume, optimizer=resume and self.job.checkpoint.load_optim)
            except DamagedCheckpointError as error:
                source = source.fall_back(error, self._notify)

    def _notify(self, *notices: str) -> None:
        if self.context.rank == self.context.layout.world_size - 1:
            notify(*notices)

    def _announce_changes(self) -> None:
        if self.source is not None:
            changes = changed_settings(self.job, self.source.metadata, with_data=False)
            self._notify(*(f"Changed since the checkpoint: {change}" for change in changes))

    def _follow_the_model(self) -> None:
        """A module may have put a new tensor in a buffer's place, and a script may have added a parameter."""
        live = [pair for chunk in self._chunks.values() for pair in sharded_tensors(chunk)]
        check_no_new_parameters(self._tensors, live)
        in_buckets = {id(member.param) for bucket in self.state.buckets for member in bucket.members}
        self._tensors = live
        self._fixed[:] = [(spec, tensor) for spec, tensor in live if id(tensor) not in in_buckets]

    def _wait_layer_by_layer(self) -> list[Tensor]:
        """Have each layer wait for its own weights' gather. Returns the parameters outside all layers."""
        optimizer = self.optimizer
        inside: set[int] = set()
        gathers = any(bucket.sharded for bucket in optimizer.buckets)
        for chunk in self._chunks.values():
            for layer in chunk.transformer_layers():
                params = list(layer.parameters())
                inside.update(map(id, params))
                if gathers:  # A hook puts every call of the layer on a slower path.
                    layer.register_forward_pre_hook(lambda *_, params=params: optimizer.wait_for(params))
        return [param for param in self._model.parameters() if id(param) not in inside]

    @property
    def model(self) -> nn.ModuleList:
        """This rank's chunks of the model, with up-to-date weights. To change weights, use `state.edit_weights`.

        Under ZeRO-3 this gathers them, so every rank asks together. They stay whole until the next step.
        """
        self.synchronize()
        if self.residency is not None:
            self.residency.gather_all()
        return self._model

    @property
    def loss_is_cross_entropy(self) -> bool:
        """Whether `StepResult.loss` is the next token's, whose exponential is the perplexity."""
        return self.job.objective.objective == "lm" and self._objective is None and self._loss is None

    def synchronize(self) -> None:
        """Finish the weight gathers that the last step left running behind the next forward."""
        self._check_is_on_device()
        self.optimizer.wait_for()

    def close(self) -> None:
        """Finish what is in flight, on all ranks."""
        self.optimizer.wait_for()
        self.saver.finish()
        self.context.world.barrier()

    @contextmanager
    def adapters_off(self) -> Iterator[None]:
        """Inside this context the model is LoRA's frozen base, which can serve as a reference at no cost in memory.

        with engine.adapters_off():
            reference = engine.log_probs(batch)
        """
        model = self.job.model
        if not model.lora_rank:
            raise ConfigError(
                "The model has no adapters to turn off. Give --lora-rank, or build an engine with trainable=False."
            )
        if model.lora_train_embeddings or model.reward_head:
            raise ConfigError(
                "--lora-train-embeddings and --reward-head train more than adapters, so turning those off does not "
                "give the first model back. Build a second engine with trainable=False."
            )
        were_off = self._adapters_are_off
        self._adapters_are_off = True
        try:
            with adapters_off(self._model):
                yield
        finally:
            self._adapters_are_off = were_off

    def _check_is_on_device(self) -> None:
        if self._is_on_host:
            raise ConfigError("The engine's state is in the host's memory. Call to_device() first.")

    def _check_can_train(self) -> None:
        self._check_is_on_device()
        if not self.trainable:
            raise ConfigError("This engine holds weights only. To train it, build it without trainable=False.")
        if self._adapters_are_off:
            raise ConfigError("With its adapters off the model has nothing to train. Step outside adapters_off().")

    def begin_phase(self, job: JobConfig, *, digests: Sequence[Digest] | None = None) -> None:
        """The training loop calls this between two steps, when a plan's next phase begins.

        Args:
            job: Gives the blend, the length, the batch sizes, RoPE and windows.
            digests: Of that phase's files, for checkpoints to record.
        """
        if digests is not None:
            self._digests = tuple(digests)
        set_phase_settings(self.job, phase_settings_of(job))
        training = self.job.training
        full_batch = BatchSchedule(training, self.context.layout.dp).full_size
        self._learning_rate = LearningRate(self.job.optimizer, training, full_batch)
        for chunk in self._chunks.values():
            for layer in chunk.transformer_layers():
                layer.follow_reach(self.job.model)

    def load_batch(self, batch: GlobalBatch | LocalBatch) -> LocalBatch:
        """The host's part of a step. It needs no other rank, so a thread may do it ahead of time."""
        if isinstance(batch, LocalBatch):
            return batch
        job = self.job
        masks_eod = job.data.eod_mask_loss and not job.data.has_records
        local = load_batch(
            batch,
            job.training.micro_batch_size,
            job.model,
            self.context,
            masks_eod=masks_eod,
            objective=self._objective,
        )
        if self._loss is None:
            local.check_all_used()
        if self.second is not None:
            try:
                validate_sequence(self.second.job.model, self.context.layout, local.seq_length)
            except ConfigError as error:
                raise ConfigError(f"The batch must suit the {job.objective.second_role} too. For it, {error}") from None
        return local

    def _load_to_score(self, batch: GlobalBatch | LocalBatch) -> LocalBatch:
        if self._has_custom_head:
            raise ConfigError("A custom head predicts no tokens. Score them with an engine that has none.")
        if isinstance(batch, LocalBatch):
            return batch
        job = self.job
        local = load_batch(without_loss_inputs(batch), job.training.micro_batch_size, job.model, self.context)
        local.check_all_used()
        return local

    def train_step(self, batch: GlobalBatch | LocalBatch) -> StepResult:
        """One optimizer step.

            result = engine.train_step({"tokens": ids[:, :-1], "labels": ids[:, 1:]})

        Args:
            batch: The whole global batch, the same on every rank: a mapping of `[batch, s]` arrays, or a list of one
                mapping for each sample. It has "tokens" and "labels", which are the next tokens or -100 for no loss;
                and may have "loss_mask", "position_ids" and "document_ids". Its size is a multiple of
                --micro-batch-size times the data-parallel size.

        Returns:
            The loss, the gradient norm and so on. Reading one of them waits for the device.
        """
        result = self.compute_gradients(batch)
        self.apply_gradients(result)
        return result

    def compute_gradients(self, batch: GlobalBatch | LocalBatch) -> StepResult:
        """The first half of `train_step`. Afterwards `state.gradients()` are complete, times the loss scale."""
        self._check_can_train()
        local = self.load_batch(batch)
        validate_batch(local.size, self.job.training.micro_batch_size, self.context.layout.dp, "The batch size")
        if not self._has_stepped:
            self._follow_the_model()
            if self.context.device.type == "cpu":
                keep_large_blocks()
            self._has_stepped = True
        self._reducer.start_step()
        with torch.enable_grad():
            result = self._run(local, training=True)
        with record_function("gradient reduction"):
            self._reducer.finish_step()
        self.optimizer.drop_frozen_gradients()
        result.add("gradient_squares", self.optimizer.local_sum_of_squares(self.optimizer.gradients))
        return self._sum_over_ranks(result)

    def _sum_over_ranks(self, result: StepResult) -> StepResult:
        result.cast_votes({name: holds() for name, holds in self.votes.items()})
        self.context.world.all_reduce(result.values)
        return result

    def apply_gradients(self, result: StepResult) -> None:
        """The second half: clip and update, or skip on every rank if anything is not finite, or on a spike.

        Args:
            result: What `compute_gradients` has just returned.
        """
        result.learning_rate, vocabulary_rate = self._learning_rate.at(self.iteration, self.consumed_samples)
        scale = self._loss_scale.value
        limit = self.job.optimizer.clip_grad
        norm = result.on_device("gradient_squares").sqrt() / scale
        not_finite = ~(norm + result.on_device("loss")).isfinite()
        skip = not_finite
        if self._spike_guard is not None:
            skip = not_finite | self._spike_guard.judge(norm, result, not_finite=not_finite)
        divisor = scale * ((norm + 1e-6) / limit).clamp(min=1) if limit else scale
        with record_function("optimizer"):
            self.optimizer.step(result.learning_rate, vocabulary_rate, divisor, skip)
            self.optimizer.publish(first=self._outside_layers)
        if not self.job.optimizer.gathers_behind_forward(self.context.device.type):
            self.synchronize()
        for router in self._routers:
            router.update_bias(result.load_on_device(router.layer_number - 1) * ~skip)
        if self._load_history is not None:
            self._load_history.update(result, skip)
        self._loss_scale.update(not_finite)
        self.iteration += 1
        self.consumed_samples += result.samples

    @torch.no_grad()
    def eval_step(self, batch: GlobalBatch | LocalBatch) -> StepResult:
        """The loss, with no dropout and no label smoothing.

        Args:
            batch: As for `train_step`, but of any size.
        """
        return self._sum_over_ranks(self._run(self.load_batch(batch), training=False))

    @torch.no_grad()
    def log_probs(self, batch: GlobalBatch, *, temperature: float = 1.0) -> Tensor:
        """The labels' log-probabilities, `[batch, s]` in at least fp32, on every rank. There is no dropout.

        Args:
            batch: Of any size. A label of -100 gets 0. A loss mask and any objective's fields change nothing.
            temperature: Divides the logits.
        """
        check_temperature(temperature)
        local = self._load_to_score(batch)
        return self.forward_passes(LogProbPasses, local, temperature=temperature).whole_batch()

    @torch.no_grad()
    def forward_passes(self, kind: type[SomePasses], batch: LocalBatch, **options: Any) -> SomePasses:
        """Run passes of this `kind` as an evaluation does, and return them with whatever they have collected."""
        self._get_ready(training=False)
        passes = self._passes(kind, batch, **options)
        self._execute(passes, training=False)
        return passes

    def passes(self, batch: LocalBatch) -> StepPasses:
        """The passes of the next step, for running one by one."""
        settings = self.job.objective
        if settings.objective == "distill":
            assert self.second is not None
            run_teacher = partial(self.second.forward_passes, TeacherPasses)
            return self._passes(DistillationPasses, batch, settings=settings, run_teacher=run_teacher)
        if self._objective is not None:
            reference = None
            if settings.objective == "dpo":
                reference = self._reference_log_probs(batch.without_routed_experts())
            return self._passes(ObjectivePasses, batch, objective=self._objective, reference=reference)
        return self._passes(StepPasses, batch, loss=self._loss, z_loss_coeff=settings.z_loss_coeff)

    def _reference_log_probs(self, batch: LocalBatch) -> dict[int, Tensor]:
        if self.second is not None:
            return self.second.forward_passes(LogProbPasses, batch, temperature=1.0).log_probs
        training = self._model.training
        with self.adapters_off():
            passes = self.forward_passes(LogProbPasses, batch, temperature=1.0)
        self._get_ready(training=training)
        return passes.log_probs

    def _passes(self, kind: type[SomePasses], batch: LocalBatch, **options: Any) -> SomePasses:
        key = rng.derive_key(self.job.training.seed, "step", self.iteration)
        scale = self._loss_scale.value
        return kind(
            self._chunks,
            self.context,
            batch,
            key=key,
            loss_scale=scale,
            reducer=self._reducer,
            residency=self.residency,
            load_history=self._load_history,
            **options,
        )

    def _run(self, batch: LocalBatch, *, training: bool) -> StepResult:
        self._get_ready(training=training)
        passes = self.passes(batch)
        self._execute(passes, training=training)
        return passes.result

    def _get_ready(self, *, training: bool) -> None:
        self._check_is_on_device()
        if self._model.training != training:
            self._model.train(training)
        self.optimizer.wait_for(self._outside_layers)

    def _execute(self, passes: StepPasses, *, training: bool) -> None:
        plan = self.plan
        program = rank_program(
            plan.schedule,
            plan.pp,
            passes.num_microbatches,
            plan.chunks,
            rank=self.context.coordinates.pp,
            forward_only=not training,
            late_receives=self.job.training.pipeline_late_receives,
        )
        with ExitStack() as stack:
            if self.job.model.fp8 and self.job.optimizer.zero_level < 3:  # ZeRO-3 has no memory for the copies.
                stack.enter_context(steady_weights(self._model.parameters()))
            if self.residency is not None:
                stack.enter_context(self.residency.step(program, training=training))
            run_program(program, passes, self.context.group("pp", channel="pipeline"))

    def weights(self) -> dict[str, Tensor]:
        """Every logical weight, whole, on every rank."""
        self.synchronize()
        self._follow_the_model()
        return self.state.gather(self.state.weights(unique=True))

    def gradients(self) -> dict[str, Tensor]:
        """Every logical gradient, whole, on every rank. Call it right after `compute_gradients`."""
        self._check_is_on_device()
        whole = self.state.gather(self.state.gradients(unique=True))
        return {name: gradient.div_(self._loss_scale.value) for name, gradient in whole.items()}

    def weight_norm(self) -> float:
        self.synchronize()
        self.optimizer.offload.settle()
        total = self.optimizer.local_sum_of_squares(self.optimizer.masters)
        self.context.world.all_reduce(total)
        return readback.read(total.sqrt(), "weight norm")

    def check_replicas(self) -> None:
        """Raise on every rank if two copies of a weight differ in any bit."""
        self.synchronize()
        check_replicas(self._replicated_tensors(), self.context)

    def _replicated_tensors(self) -> Iterator[tuple[ParamSpec, Tensor]]:
        """Under ZeRO-3, each is whole only until the next is asked for."""
        done = set()
        for bucket in self.residency.each_bucket_whole() if self.residency else ():
            for spec, param, _ in bucket.members:
                done.add(id(param))
                yield spec, param
        for spec, tensor in self._tensors:
            # An ordinary module's buffer may follow the samples that its rank has seen.
            if id(tensor) not in done and (isinstance(tensor, nn.Parameter) or not spec.plain):
                yield spec, tensor

    def _shards(self, *, optimizer: bool) -> list[Shard]:
        self._follow_the_model()
        return [*self.state.weights(unique=True), *(self.state.moments(unique=True) if optimizer else ())]

    def save(self, folder: StrLocation, *, optimizer: bool = True, background: bool = False) -> Location:
        """Write `folder/iter_NNNNNNN`, which any layout can load.

        Args:
            folder: A path that all ranks see, or the URL of an object store.
            optimizer: Also save the optimizer's state, which a resume needs.
            background: Return after a copy to host memory. The next `save`, `saver.finish` or `close` waits for the
                rest, and raises its error.

        Returns:
            The checkpoint's own folder.
        """
        self.synchronize()
        optimizer = optimizer and self.trainable
        model = self.job.model
        tokenizer = self.tokenizer
        metadata = Metadata(model.architecture(), self.consumed_samples, model.dtype_name, run_settings(self.job))
        metadata.origin = self._origin
        metadata.run = self.run_record
        if self._digests:
            metadata.settings[DATASETS] = [list(digest) for digest in self._digests]
        if history := self._planned_history or self._loaded_history:
            metadata.settings[PHASES] = history
        if optimizer:
            scale = self._loss_scale
            metadata.optimizer = {
                "name": self.job.optimizer.optimizer,
                "state": list(self.optimizer.state),
                "steps": int(readback.read(self.optimizer.steps, "optimizer steps")),
                "loss_scale": readback.read(scale.state, "loss scale") if scale.dynamic else None,
            }
            if self.optimizer.first_steps:
                metadata.optimizer[FIRST_STEPS] = self.optimizer.first_steps
            if self._load_history is not None:
                metadata.optimizer[EXPERT_LOADS] = self._load_history.to_json()
            if self._spike_guard is not None:
                metadata.optimizer[GRADIENT_NORMS] = self._spike_guard.to_json()
        extras = None if tokenizer is None else lambda path: tokenizer.save(path / TOKENIZER_FOLDER)
        shards = self._shards(optimizer=optimizer)
        return self.saver.save(folder, self.iteration, shards, metadata.to_json(), extras, background=background)

    def load(self, source: WeightSource | StrLocation, *, progress: bool = True, optimizer: bool = True) -> None:
        """Read the weights of a checkpoint of this architecture, saved under any layout.

        Args:
            source: A checkpoint, a --save folder, whose newest it takes, or a Hugging Face name or folder.
            progress: Also take its iteration and its count of samples.
            optimizer: Also take the optimizer's state. Otherwise the optimizer starts afresh.
        """
        if not isinstance(source, WeightSource):
            source = WeightSource.of_model(source, leave_out=self.job.checkpoint.leave_out)
        self._load(source, progress=progress, optimizer=optimizer)
        if progress:
            self._announce_changes()
        if self.second is not None and (found := self.job.objective.second_model):
            self._notify(f"The {self.job.objective.second_role} is still {describe_record(found.record)}.")

    def _load(self, source: WeightSource, *, progress: bool, optimizer: bool) -> None:
        self._check_is_on_device()
        optimizer = optimizer and self.trainable
        self._follow_the_model()
        self._notify(*load_state(self.state, self._tensors, self.job, source, resume=progress, optimizer=optimizer))
        self._notify(*restore_load_history(self._load_history, source, optimizer=optimizer))
        self._notify(*restore_spike_guard(self._spike_guard, source, optimizer=optimizer))
        metadata = source.metadata
        stored = metadata.optimizer if optimizer else None
        self.source = source
        self._origin = metadata.origin
        if stored is None:
            self.optimizer.reset()
            self._loss_scale.reset()
        else:
            self.optimizer.steps.fill_(stored["steps"])
            self.optimizer.set_first_steps(first_steps(self.job.optimizer, source))
            if self._loss_scale.dynamic and stored["loss_scale"]:
                self._loss_scale.state.copy_(torch.tensor(stored["loss_scale"], dtype=torch.float64))
        if progress:
            self.iteration = source.iteration
            self.consumed_samples = metadata.consumed_samples
            self._loaded_history = metadata.settings.get(PHASES)

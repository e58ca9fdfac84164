"""An engine's weights, gradients and optimizer state, as regions of logical tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.checkpoint import DamagedCheckpointError, Shard
from megatron_lite.comm import Group, ParallelContext
from megatron_lite.errors import CheckpointError
from megatron_lite.layout import ParamSpec, place
from megatron_lite.optim import Bucket, Optimizer
from megatron_lite.resolution.weight_source import WeightSource

_VOCABULARY = ("embedding.word_embeddings.weight", "output_layer.weight")


def state_prefix(name: str) -> str:
    return f"optimizer.{name}."


def has_new_tokens(name: str, stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether `shape` is the `stored` one of an embedding or a head, with more rows."""
    return name in _VOCABULARY and stored[0] < shape[0] and stored[1] == shape[1]


class TensorForm(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def describe_tensors(shards: Sequence[Shard], world: Group) -> dict[str, TensorForm]:
    """The logical tensors that any rank has `shards` of. All ranks call this together."""
    own = {shard.name: [shard.shape, str(shard.tensor.dtype).removeprefix("torch.")] for shard in shards}
    return {
        name: TensorForm(tuple(shape), getattr(torch, dtype))
        for found in world.all_gather_json(own)
        for name, (shape, dtype) in found.items()
    }


def _shards_of(
    buckets: Sequence[Bucket], tensors: Sequence[Tensor], *, unique: bool, prefix: str = ""
) -> Iterator[Shard]:
    """`tensors` cover their buckets' `owned` ranges."""
    for bucket, owned in zip(buckets, tensors, strict=True):
        if bucket.primary or not unique:
            for part, box, view in bucket.regions(owned, bucket.share if unique else bucket.owned):
                yield Shard(prefix + part.name, part.shape, box, view)


@dataclass(frozen=True)
class TrainingState:
    """Shards are views, so writing to them changes the engine.

    With `unique`, the ranks between them yield each element exactly once. Otherwise each yields all that
    it updates. `fixed` lists the tensors that the optimizer does not hold: buffers and frozen weights.
    Under ZeRO-3 the frozen matrices are sharded too, in the buckets `frozen`.
    """

    context: ParallelContext
    optimizer: Optimizer
    fixed: Sequence[tuple[ParamSpec, Tensor]]
    frozen: Sequence[Bucket] = field(default=(), kw_only=True)

    @property
    def buckets(self) -> list[Bucket]:
        return [*self.optimizer.buckets, *self.frozen]

    def weights(self, unique: bool = False) -> Iterator[Shard]:
        """Trainable weights come from the master copy, which has every bit."""
        self.optimizer.offload.settle()
        yield from _shards_of(self.optimizer.buckets, self.optimizer.masters, unique=unique)
        yield from _shards_of(self.frozen, [bucket.owned_weights for bucket in self.frozen], unique=unique)
        for spec, tensor in self.fixed:
            for piece in place(spec, self.context.layout, self.context.rank):
                if piece.owner or not unique:
                    view = tensor.detach()[piece.local.slices].view(piece.box.shape)
                    yield Shard(piece.part.name, piece.part.shape, piece.box, view)

    def gradients(self, unique: bool = False) -> Iterator[Shard]:
        for part, box, view in self.optimizer.gradient_regions(unique=unique):
            yield Shard(part.name, part.shape, box, view)

    def moments(self, unique: bool = False) -> Iterator[Shard]:
        for name, part, box, view in self.optimizer.state_regions(unique=unique):
            yield Shard(state_prefix(name) + part.name, part.shape, box, view)

    def bytes_held(self) -> tuple[int, int, int]:
        """On the device between steps: by this rank's weights, its gradients, and its optimizer with the masters."""
        pairs = zip(self.optimizer.masters, self.optimizer.buckets, strict=True)
        copies = [master for master, bucket in pairs if master is not bucket.owned_weights]
        tensors = [tensor for tensors in (copies, *self.optimizer.state.values()) for tensor in tensors]
        held = [bucket.bytes_held() for bucket in self.buckets]
        return (
            sum(weights for weights, _ in held) + sum(tensor.nbytes for _, tensor in self.fixed),
            sum(gradients for _, gradients in held),
            sum(tensor.nbytes for tensor in tensors if not self.optimizer.offload.holds(tensor)),
        )

    def edit_weights(self, edit: Callable[[Shard], object]) -> None:
        """Change weights, in any layout. Every rank calls this together.

            engine.state.edit_weights(lambda shard: shard.tensor.mul_(0.5))

        Args:
            edit: Writes in place to `shard.tensor`, which is the region `shard.box` of the tensor `shard.name`.
        """
        self.optimizer.wait_for()
        for shard in self.weights():
            edit(shard)
        self._publish()

    def _publish(self) -> None:
        for bucket in self.frozen:
            bucket.publish().wait()
        self.optimizer.publish()
        self.optimizer.wait_for()

    def load(self, source: WeightSource, moments: bool, is_new: Callable[[str], bool]) -> None:
        """Loading is resharding: each rank reads the boxes it needs, whoever wrote them.

        A tensor that `is_new` may be absent from the source, and then keeps its initial value.
        """
        shards = [*self.weights(), *(self.moments() if moments else ())]
        needed = {shard.name: shard.shape for shard in shards}
        # An empty buffer has no shard, but the run may have grown it.
        needed |= {
            part.name: part.shape
            for spec, tensor in self.fixed
            for part in spec.parts
            if spec.plain and not tensor.numel() and part.name in source.shapes
        }
        for name, shape in needed.items():
            stored = source.shapes.get(name)
            grown = stored and has_new_tokens(name, stored, shape)
            if stored != shape and not grown and not (stored is None and is_new(name)):
                found = "no such tensor" if stored is None else f"the shape {list(stored)}"
                raise CheckpointError(
                    f"The model needs {name} of shape {list(shape)}, but {source.path} has "
                    f"{found}. Check that the checkpoint is of this model."
                )
        self.optimizer.wait_for()
        damage = None
        failure = None
        try:
            for shard in shards:
                if shard.name in source.shapes:
                    source.fill(shard)
        except DamagedCheckpointError as error:
            damage = error.finding or str(error)
        except CheckpointError as error:
            failure = str(error)
        # One rank may find damage in a chunk that no other reads, or be the only one that the store fails.
        reports = self.context.world.all_gather_json([damage, failure] if damage or failure else None)
        if failure := next((report[1] for report in reports if report and report[1]), None):
            raise CheckpointError(failure).on_all_ranks()
        if damage := next((report[0] for report in reports if report), None):
            raise DamagedCheckpointError.of(damage).on_all_ranks()
        self._publish()

    def gather(self, shards: Iterator[Shard]) -> dict[str, Tensor]:
        """Whole tensors on every rank, from `unique` shards. For models that fit on one device."""
        world = self.context.world
        mine = list(shards)
        whole = {
            name: torch.zeros(shape, dtype=dtype, device=self.context.device)
            for name, (shape, dtype) in sorted(describe_tensors(mine, world).items())
        }
        for shard in mine:
            whole[shard.name][shard.box.slices] = shard.tensor
        for tensor in whole.values():
            world.all_reduce(tensor)
        return whole

"""One rank's view of a layout: its coordinates, its device and its groups."""

from __future__ import annotations

from functools import partial

import torch

from megatron_lite.comm.fake import FakeProcessGroup
from megatron_lite.comm.group import Group
from megatron_lite.errors import ConfigError
from megatron_lite.layout import Layout
from megatron_lite.layout.communicators import CommunicatorOptions, CommunicatorSettings
from megatron_lite.layout.partition import Partition, is_all_alone

# NCCL runs a communicator's calls in order. Gradient buckets and pipeline messages therefore get
# channels of their own: a large transfer in the background never delays a layer's collective.
_CHANNELS: dict[str, list[tuple[str, ...]]] = {
    "compute": [
        *[(axis,) for axis in ("tp", "cp", "dp", "pp", "ep", "etp", "edp", "ends")],
        *[("cp", "dp"), ("tp", "cp"), ("tp", "pp"), ("tp", "cp", "dp"), ("etp", "ep")],
    ],
    "gradients": [("cp", "dp"), ("tp", "cp", "dp"), ("cp", "dp", "ends"), ("edp",), ("etp", "edp")],
    "pipeline": [("pp",)],
}

# One channel's groups so far. Each partition here repeats rank 0's group over the grid, so that group names it.
_Made = dict[tuple[tuple[int, ...], CommunicatorOptions], Group]


class ParallelContext:
    """Building one is a collective over `world`. With no arguments it is a single rank on the CPU.

        context = ParallelContext(Layout.fit(world.size(), tp=2), world)
        context.group("tp").all_reduce(tensor)

    Args:
        layout: Takes exactly the ranks of `world`.
        world: The group of all ranks, such as `parallel_state.get_world()`.
        device: Of this rank's tensors. Default: the world's.
        communicators: How NCCL is to run each group.
    """

    def __init__(
        self,
        layout: Layout | None = None,
        world: Group | None = None,
        device: torch.device | None = None,
        *,
        communicators: CommunicatorSettings | None = None,
    ) -> None:
        self.communicators = communicators or CommunicatorSettings()
        self.layout = layout or Layout()
        self.world = FakeProcessGroup() if world is None else world
        if self.world.size() != self.layout.world_size:
            raise ConfigError(
                f"{self.layout} takes {self.layout.world_size} rank(s), but the world has "
                f"{self.world.size()}. Use Layout.fit(world_size, ...) to derive the data-parallel size."
            )
        self.device = device or self.world.device
        self.rank = self.world.rank()
        self.coordinates = self.layout.coordinates(self.rank)
        self._groups: dict[tuple[str, tuple[str, ...]], Group] = {}
        self._instances: dict[tuple[tuple[str, ...], int], tuple[Group, Group]] = {}
        self._create_groups()

    def _create_groups(self) -> None:
        for channel, combinations in _CHANNELS.items():
            made: _Made = {}
            for axes in combinations:
                partition = Partition(self.layout.world_size, partial(self.layout.peers, axes))
                options = self.communicators.options_for(axes, channel)
                self._groups[channel, axes] = self._shared(made, partition, f"{'+'.join(axes)} {channel}", options)
        # NCCL requires that a communicator's first call be one that all its members make.
        if self.device.type != "meta":
            self.group("pp", channel="pipeline").all_reduce(torch.zeros(1, device=self.device))

    def _shared(self, made: _Made, partition: Partition, name: str, options: CommunicatorOptions) -> Group:
        """Axes that cut the ranks alike use one communicator."""
        key = (partition.group_of(0), options)
        if key not in made:
            made[key] = self._make_group(partition, name, options)
        return made[key]

    def _make_group(self, partition: Partition, name: str, options: CommunicatorOptions) -> Group:
        return self.world.split_with(partition, name, options)

    def __deepcopy__(self, memo: dict[int, object]) -> ParallelContext:
        """A copy of a module stays on the same ranks."""
        return self

    def group(self, *axes: str, channel: str = "compute") -> Group:
        """The group of this rank's peers along `axes`, which are named in grid order."""
        return self._groups[channel, axes]

    def create_instances(self, wanted: int) -> None:
        """Make the groups of hybrid sharding. All ranks call this together."""
        made: _Made = {}
        for axes in _CHANNELS["gradients"]:
            count = self.layout.instances(axes, wanted)
            if count == 1 or (axes, wanted) in self._instances:
                continue
            options = self.communicators.options_for(axes, "gradients")
            within, across = _instance_partitions(self.layout, axes, count)
            name = "+".join(axes)
            self._instances[axes, wanted] = (
                self._shared(made, within, f"{name} within an instance", options),
                self._shared(made, across, f"{name} across instances", options),
            )

    def instance_groups(self, axes: tuple[str, ...], wanted: int) -> tuple[Group, Group]:
        """Of a gradient's group: the ranks of this one's instance, and those at its place in every instance."""
        if self.layout.instances(axes, wanted) == 1:
            return self.group(*axes, channel="gradients"), FakeProcessGroup()
        return self._instances[axes, wanted]

    @classmethod
    def fake(cls, layout: Layout, rank: int = 0, device: torch.device | None = None) -> ParallelContext:
        """One rank of any layout, on fake groups."""
        return cls(layout, FakeProcessGroup(rank, layout.world_size), device)

    @staticmethod
    def of_tensor_group(group: Group) -> ParallelContext:
        """Tensor parallelism alone, over a group that the caller made. This is no collective."""
        return _TensorGroupContext(Layout(tp=group.size(), etp=group.size()), group)


def _instance_partitions(layout: Layout, axes: tuple[str, ...], count: int) -> tuple[Partition, Partition]:
    """Each group along `axes` cut into `count` runs; and the ranks that have the same place in those runs."""

    def within(rank: int) -> tuple[int, ...]:
        peers = layout.peers(axes, rank)
        length = len(peers) // count
        start = peers.index(rank) // length * length
        return peers[start : start + length]

    def across(rank: int) -> tuple[int, ...]:
        peers = layout.peers(axes, rank)
        length = len(peers) // count
        return peers[peers.index(rank) % length :: length]

    return Partition(layout.world_size, within), Partition(layout.world_size, across)


class _TensorGroupContext(ParallelContext):
    def _make_group(self, partition: Partition, name: str, options: CommunicatorOptions) -> Group:
        return FakeProcessGroup() if is_all_alone(partition) and self.world.size() > 1 else self.world

"""One check of every call, for the strict ranks and for real process groups. Run as a script under torchrun."""

import torch


def check_collectives(world):
    rank, size, device = world.rank(), world.size(), world.device

    def tensor(values):
        return torch.tensor(values, dtype=torch.float64, device=device)

    for op, expected in (("sum", sum(range(size))), ("max", size - 1), ("min", 0)):
        value = tensor([rank])
        world.all_reduce(value, op)
        assert value.tolist() == [expected]

    in_place = tensor([rank] * (2 * size))
    world.all_gather(in_place, in_place[2 * rank : 2 * rank + 2])
    assert in_place.tolist() == [n // 2 for n in range(2 * size)]
    world.reduce_scatter(in_place[2 * rank : 2 * rank + 2], in_place, async_op=True).wait()
    assert in_place[2 * rank : 2 * rank + 2].tolist() == [size * rank] * 2

    # Rank r receives r rows from everyone, so rank 0 receives nothing.
    received = tensor([0] * (rank * size))
    world.all_to_all(received, tensor([rank] * sum(range(size))), [rank] * size, list(range(size)))
    assert received.tolist() == [source for source in range(size) for _ in range(rank)]

    value = tensor([rank])
    world.broadcast(value, size - 1)
    assert value.tolist() == [size - 1]
    if size > 1:
        world.exchange([(tensor([rank]), (rank + 1) % size)], [(value, (rank - 1) % size)])
        assert value.tolist() == [(rank - 1) % size]
    assert world.all_gather_json({"é": "x" * rank}) == [{"é": "x" * n} for n in range(size)]
    return "checked"


def check_own_groups_only():
    """Between a script's own groups, which only some ranks are in. The middle stages have no peer along "ends"."""
    from unittest.mock import patch

    import torch.distributed as dist

    from megatron_lite.comm import ParallelContext, current_world
    from megatron_lite.layout import Layout

    rank, size = dist.get_rank(), dist.get_world_size()
    dist.new_group([0, 1])
    with patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        context = ParallelContext(Layout(pp=size), current_world())
    assert new_group.call_count and all(rank in call.args[0] for call in new_group.call_args_list)
    check_collectives(context.group("ends"))
    assert context.group("ends").size() == (2 if rank in (0, size - 1) else 1)
    later = dist.new_group([0, size - 2])
    if rank in (0, size - 2):
        dist.barrier(later)


def check_megatron_style_script():
    import torch.distributed as dist

    from megatron_lite import TransformerConfig, parallel_state
    from megatron_lite.comm import shutdown_world
    from megatron_lite.tensor_parallel import ColumnParallelLinear

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    for group in (parallel_state.get_world(), parallel_state.get_context().group("tp")):
        check_collectives(group)
    for group in (parallel_state.get_data_parallel_group(), parallel_state.get_pipeline_model_parallel_group()):
        count = torch.ones(1)
        dist.all_reduce(count, group=group)
        assert count.item() == group.size() == dist.get_world_size(group)
        dist.barrier(group)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    layer = ColumnParallelLinear(3, 8, config=TransformerConfig(), gather_output=True, tp_group=dist.group.WORLD)
    assert layer.weight.shape == (8 // dist.get_world_size(), 3)
    assert layer(torch.ones(1, 1, 3, device=layer.weight.device))[0].shape == (1, 1, 8)
    check_own_groups_only()
    shutdown_world()
    print("checked")


if __name__ == "__main__":
    check_megatron_style_script()

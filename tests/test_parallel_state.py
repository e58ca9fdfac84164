import pytest

from megatron_lite import ParallelTransformerBlock, TransformerConfig
from megatron_lite import parallel_state as state
from megatron_lite.errors import ConfigError
from megatron_lite.testing import run_ranks
from megatron_lite.training import Engine
from tests import jobs


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    state.destroy_model_parallel()


def test_with_nothing_initialised_there_is_one_rank():
    assert not state.model_parallel_is_initialized()
    assert (state.get_tensor_model_parallel_world_size(), state.get_data_parallel_world_size()) == (1, 1)
    assert state.is_pipeline_first_stage()
    assert state.is_pipeline_last_stage()


def test_getters_follow_megatrons_rank_order():
    def describe(_):
        state.initialize_model_parallel(2, 2, expert_model_parallel_size=4, expert_tensor_parallel_size=1)
        return (
            state.get_tensor_model_parallel_src_rank(),
            state.get_data_parallel_group().ranks,
            state.get_expert_model_parallel_rank(),
            state.get_pipeline_model_parallel_next_rank(),
            state.get_embedding_group().ranks,
            state.get_model_parallel_group().ranks,
            state.is_pipeline_last_stage(),
        )

    assert run_ranks(describe, 8)[7] == (6, (5, 7), 3, 3, (3, 7), (2, 3, 6, 7), True)


def test_the_setters_pose_as_one_rank_of_a_larger_job():
    state.set_tensor_model_parallel_world_size(2)
    state.set_tensor_model_parallel_rank(1)
    state.set_pipeline_model_parallel_world_size(2)
    state.set_pipeline_model_parallel_rank(1)
    block = ParallelTransformerBlock(TransformerConfig(4, 12, 4, 10))
    assert [layer.layer_number for layer in block.layers] == [3, 4]
    assert block._get_layer(0).mlp.linear_fc1.pieces("weight")[0].box.start == (24, 0)


def test_a_config_that_asks_for_groups_which_do_not_exist_is_refused():
    with pytest.raises(ConfigError, match=r"initialize_model_parallel\(tensor_model_parallel_size=2\)"):
        ParallelTransformerBlock(TransformerConfig(2, 12, 4, tensor_model_parallel_size=2))


def test_initialising_twice_is_refused():
    state.initialize_model_parallel()
    with pytest.raises(ConfigError, match="destroy_model_parallel"):
        state.initialize_model_parallel()


@pytest.mark.parametrize(("schedule", "last"), [("1f1b", 2), ("interleaved", 2), ("zero-bubble-v", 0)])
def test_the_last_stage_is_where_an_engine_puts_the_head(schedule, last):
    def describe(_):
        state.initialize_model_parallel(1, 3)
        engine = Engine(jobs.job(jobs.GPT, f"--pipeline-schedule {schedule}"))
        assert state.is_pipeline_last_stage() == any(chunk.post_process for chunk in engine.model)
        assert state.get_pipeline_model_parallel_last_rank() == last
        return state.get_embedding_group().size()

    assert run_ranks(describe, 3)[0] == len({0, last})


def test_a_v_s_ends_are_the_first_rank_s_two_chunks():
    def describe(_):
        state.initialize_model_parallel(1, 2, pipeline_schedule="zero-bubble-v")
        return [(state.is_pipeline_first_stage(False, n), state.is_pipeline_last_stage(False, n)) for n in range(2)]

    assert run_ranks(describe, 2) == [[(True, False), (False, True)], [(False, False), (False, False)]]

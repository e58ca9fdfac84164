"""Lowered programs, replayed by two models of a network that share no code with the lowering."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.schedule import (
    SCHEDULES,
    Compute,
    Costs,
    Exchange,
    Message,
    Pass,
    build_program,
    generate,
    lower,
    simulate,
)
from megatron_lite.schedule.lowering import rank_program

TYPICAL = [("1f1b", 1), ("gpipe", 1), ("zero-bubble", 1), ("interleaved", 3), ("zero-bubble-v", 2)]


class Deadlock(Exception):
    pass


@st.composite
def jobs(draw):
    """Arguments of `generate`."""
    name = draw(st.sampled_from([*SCHEDULES, "interleaved"]))
    pp = draw(st.integers(1, 16))
    chunks = draw(st.integers(1, 4)) if SCHEDULES[name].any_chunks else SCHEDULES[name].chunks
    chunks = chunks if pp > 1 else 1
    return name, pp, draw(st.integers(1, 3 * pp + 2)), chunks, draw(st.booleans())


def last_stage(program):
    return max(step.stage for steps in program for step in steps if isinstance(step, Compute))


def stages_in(steps):
    return {step.stage for step in steps if isinstance(step, Compute)}


def consumed(action, last):
    """The (backward, stage, microbatch) of the message that a pass needs, if any."""
    if action.kind is Pass.FORWARD:
        return (False, action.stage, action.microbatch) if action.stage > 0 else None
    if action.kind is Pass.BACKWARD_WEIGHT or action.stage == last:
        return None
    return True, action.stage, action.microbatch


def produced(action, last):
    if action.kind is Pass.FORWARD:
        return (False, action.stage + 1, action.microbatch) if action.stage < last else None
    if action.kind is Pass.BACKWARD_WEIGHT or action.stage == 0:
        return None
    return True, action.stage - 1, action.microbatch


def run_strictly(program):
    """One in-order queue a rank, no buffering and no tags. Every message must reach its own consumer."""
    last = last_stage(program)
    sends, receives = [[] for _ in program], [[] for _ in program]
    inboxes, outboxes = [set() for _ in program], [set() for _ in program]

    def run(rank):
        """Yields whether it got anywhere."""
        own = stages_in(program[rank])
        for step in program[rank]:
            if isinstance(step, Compute):
                if needed := consumed(step, last):
                    assert needed in inboxes[rank], f"{step} runs before its input has arrived"
                    inboxes[rank].remove(needed)
                if made := produced(step, last):
                    (inboxes if made[1] in own else outboxes)[rank].add(made)
                continue
            assert all(message.peer != rank for message in step.sends + step.receives)
            sends[rank], receives[rank] = list(step.sends), list(step.receives)
            yield True
            while sends[rank] or receives[rank]:
                yield deliver(rank)

    def deliver(rank):
        for send in sends[rank]:
            receive = next((message for message in receives[send.peer] if message.peer == rank), None)
            if receive:
                assert send[:3] == receive[:3], f"{send} lands in the buffer of {receive}"
                sends[rank].remove(send)
                receives[send.peer].remove(receive)
                outboxes[rank].remove(send[:3])
                inboxes[send.peer].add(send[:3])
                return True
        return False

    ranks = {rank: run(rank) for rank in range(len(program))}
    while ranks:
        moves = {rank: next(steps, None) for rank, steps in ranks.items()}
        if all(move is False for move in moves.values()):
            raise Deadlock({rank: (sends[rank], receives[rank]) for rank in ranks})
        ranks = {rank: steps for rank, steps in ranks.items() if moves[rank] is not None}
    assert not any(inboxes) and not any(outboxes), "a message was never sent, or never used"


def replay(program, costs, latency=0):
    """The makespan when exchanges run in order on a side stream, and each completes as a whole."""
    posted, arrived, clocks = {}, {}, [0] * len(program)

    def run(rank):
        side = 0
        for step in program[rank]:
            if isinstance(step, Compute):
                cost = costs[step.stage]
                arrival = arrived.get((step.kind is not Pass.FORWARD, step.stage, step.microbatch), 0)
                duration = {
                    Pass.FORWARD: cost.forward,
                    Pass.BACKWARD: cost.backward_input + cost.backward_weight,
                    Pass.BACKWARD_INPUT: cost.backward_input,
                    Pass.BACKWARD_WEIGHT: cost.backward_weight,
                }[step.kind]
                clocks[rank] = max(clocks[rank], arrival) + duration
                continue
            side = max(side, clocks[rank])
            posted.update({(message[:3], rank): side for message in step.sends + step.receives})
            partners = [(message[:3], message.peer) for message in step.sends + step.receives]
            while not all(partner in posted for partner in partners):
                yield True
            side = max(side, *(posted[partner] for partner in partners)) + latency
            arrived.update({message[:3]: side for message in step.receives})

    ranks = [run(rank) for rank in range(len(program))]
    while ranks:
        before = len(posted), len(ranks)
        ranks = [steps for steps in ranks if next(steps, False)]
        if before == (len(posted), len(ranks)):
            raise Deadlock
    return max(clocks)


def lower_naively(schedule):
    """Receive just before use, and send just after."""
    pp, last = len(schedule), last_stage(schedule)
    program = [[] for _ in schedule]
    for rank, actions in enumerate(schedule):
        for action in actions:
            step = 1 if action.kind is Pass.FORWARD else -1
            if needed := consumed(action, last):
                program[rank].append(Exchange((), (Message(*needed, (rank - step) % pp),)))
            program[rank].append(action)
            if made := produced(action, last):
                program[rank].append(Exchange((Message(*made, (rank + step) % pp),), ()))
    return program


def most_buffers(program):
    """The most receives that any rank has posted and not yet used."""
    last, most = last_stage(program), 0
    for steps in program:
        held = set()
        for step in steps:
            if isinstance(step, Exchange):
                held.update(message[:3] for message in step.receives)
            else:
                held.discard(consumed(step, last))
            most = max(most, len(held))
    return most


@pytest.mark.parametrize("pp", range(1, 17))
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_delivers_every_message_without_deadlock(name, pp):
    for microbatches in {1, max(1, pp - 1), pp, 2 * pp + 1}:
        run_strictly(build_program(name, pp, microbatches, SCHEDULES[name].chunks if pp > 1 else 1))


@settings(max_examples=150)
@given(jobs())
def test_any_job_delivers_every_message_without_deadlock(job):
    run_strictly(build_program(*job))


@pytest.mark.parametrize("chunks", [2, 3, 5])
def test_two_interleaved_ranks_keep_activations_and_gradients_apart_on_one_link(chunks):
    for microbatches in range(1, 10):
        run_strictly(build_program("interleaved", 2, microbatches, chunks))


@pytest.mark.parametrize("pp", [2, 3, 8])
@pytest.mark.parametrize(("name", "chunks"), [("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2)])
def test_the_checker_catches_receiving_just_before_use(name, chunks, pp):
    with pytest.raises(Deadlock):
        run_strictly(lower_naively(generate(name, pp, 2 * pp, chunks)))


def test_the_checker_accepts_the_naive_order_where_traffic_never_crosses():
    run_strictly(lower_naively(generate("gpipe", 4, 8)))


def test_the_checker_catches_a_message_in_the_wrong_buffer():
    first, second = map(list, build_program("gpipe", 2, 2))
    a, b = [index for index, step in enumerate(second) if isinstance(step, Exchange) and step.receives]
    second[a], second[b] = second[b], second[a]
    with pytest.raises(AssertionError, match="lands in the buffer"):
        run_strictly([first, second])


@settings(max_examples=50)
@given(jobs())
def test_lowering_keeps_the_passes_and_sends_each_output_before_the_next_pass(job):
    schedule = generate(*job)
    last = last_stage(schedule)
    for actions, steps in zip(schedule, lower(schedule), strict=True):
        assert [step for step in steps if isinstance(step, Compute)] == actions
        latest = None
        for step in steps:
            if isinstance(step, Compute):
                latest = produced(step, last)
            else:
                assert all(message[:3] == latest for message in step.sends)


@settings(max_examples=100)
@given(jobs())
def test_lowering_adds_no_bubble(job):
    _, pp, _, chunks, _ = job
    assert replay(build_program(*job), [Costs()] * pp * chunks) == simulate(generate(*job)).makespan


@pytest.mark.parametrize("pp", [2, 4, 8])
@pytest.mark.parametrize(("name", "chunks"), TYPICAL)
def test_lowering_adds_little_when_stages_are_uneven(name, chunks, pp):
    schedule, draw = generate(name, pp, 4 * pp, chunks), random.Random(0)
    program, stages = lower(schedule), pp * chunks
    heavy_head = [1] * (stages - 1) + [1.5]
    for scales in [heavy_head, *([draw.uniform(0.8, 1.2) for _ in range(stages)] for _ in range(4))]:
        costs = [Costs(scale, 1.2 * scale, 0.8 * scale) for scale in scales]
        assert replay(program, costs) <= 1.04 * simulate(schedule, costs).makespan


@pytest.mark.parametrize("pp", [2, 4, 8])
@pytest.mark.parametrize(("name", "chunks"), TYPICAL)
def test_messages_travel_while_ranks_compute(name, chunks, pp):
    schedule = generate(name, pp, 4 * pp, chunks)
    unavoidable = simulate(schedule, latency=0.1).makespan
    assert replay(lower(schedule), [Costs()] * pp * chunks, latency=0.1) <= 1.005 * unavoidable


@settings(max_examples=150)
@given(jobs())
def test_few_receives_are_posted_ahead(job):
    _, pp, microbatches, chunks, forward_only = job
    # Interleaved messages that come round the ring wait for their chunk's turn, longer in a larger group.
    allowed = 2 if chunks == 1 or forward_only else 2 * pp if microbatches % pp else 3 + pp // 4
    assert most_buffers(build_program(*job)) <= allowed


@settings(max_examples=150)
@given(jobs())
def test_late_receives_deliver_every_message_without_deadlock(job):
    program = build_program(*job, late_receives=True)
    run_strictly(program)
    assert [[step for step in steps if isinstance(step, Compute)] for steps in program] == list(
        map(list, generate(*job))
    )
    assert most_buffers(program) <= most_buffers(build_program(*job))


@pytest.mark.parametrize("pp", [2, 4, 8])
@pytest.mark.parametrize(("name", "chunks"), TYPICAL)
def test_late_receives_add_little_bubble(name, chunks, pp):
    schedule, draw = generate(name, pp, 4 * pp, chunks), random.Random(0)
    program = lower(schedule, late_receives=True)
    assert replay(program, [Costs()] * pp * chunks) == simulate(schedule).makespan
    scales = [draw.uniform(0.8, 1.2) for _ in range(pp * chunks)]
    costs = [Costs(scale, 1.2 * scale, 0.8 * scale) for scale in scales]
    assert replay(program, costs) <= 1.04 * simulate(schedule, costs).makespan


def passes_beside_a_waiting_receive(schedule, program):
    """How many passes start after a receive is posted, but before its message exists."""
    spans = {span.action: span for row in simulate(schedule).spans for span in row}
    last, count = last_stage(program), 0
    made_at = {produced(action, last): span.end for action, span in spans.items()}
    for steps in program:
        latest = 0
        for step in steps:
            if isinstance(step, Compute):
                count += spans[step].start < latest
            else:
                latest = max([latest, *(made_at[message[:3]] for message in step.receives)])
    return count


@pytest.mark.parametrize(("name", "chunks"), TYPICAL)
def test_no_pass_runs_beside_a_late_receive_whose_message_does_not_exist(name, chunks):
    schedule = generate(name, 4, 16, chunks)
    assert passes_beside_a_waiting_receive(schedule, lower(schedule)) > 16
    assert passes_beside_a_waiting_receive(schedule, lower(schedule, late_receives=True)) == 0


def test_a_long_step_holds_no_more_buffers_than_a_short_one():
    long, short = (lower(generate("interleaved", 16, microbatches, 8)) for microbatches in (512, 48))
    assert most_buffers(long) == most_buffers(short)


def test_the_turn_of_the_v_sends_no_message():
    program = build_program("zero-bubble-v", 3, 5, 2)
    sent = [message for steps in program for step in steps if isinstance(step, Exchange) for message in step.sends]
    assert {message[:2] for message in sent} == {(False, s) for s in (1, 2, 4, 5)} | {(True, s) for s in (0, 1, 3, 4)}


def test_one_rank_exchanges_nothing():
    for name in SCHEDULES:
        assert build_program(name, 1, 3) == (tuple(generate(name, 1, 3)[0]),)


def test_programs_are_built_once():
    assert build_program("1f1b", 4, 8) is build_program("1f1b", 4, 8)


@settings(max_examples=40)
@given(jobs(), st.booleans())
def test_a_rank_that_lowers_only_its_own_part_gets_the_same_program(job, late):
    name, pp, microbatches, chunks, forward_only = job
    for rank, expected in enumerate(build_program(*job, late_receives=late)):
        own = rank_program(name, pp, microbatches, chunks, rank=rank, forward_only=forward_only, late_receives=late)
        assert own == expected

"""Several clients on one scheduler, against the pretend model of test_scheduler.py."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace_executor.engine import AdapterSource, SequenceRequest
from tailrace_executor.engine.scheduling.block_pool import BlockPool
from tailrace_executor.engine.scheduling.scheduler import Readiness, Scheduler
from tests.executor.engine.scheduling.test_scheduler import Simulation, next_token

A, B, C = 1, 2, 3


def add(simulation, client, count, prompt_length=2, max_tokens=100, **options):
    """Returns the new ids. No two prompts share a prefix."""
    ids = []
    for _ in range(count):
        simulation.last_id = number = getattr(simulation, "last_id", 0) + 1
        prompt = [number] * prompt_length
        simulation.scheduler.add(SequenceRequest(number, prompt, max_tokens, client=client, **options))
        ids.append(number)
    return ids


def running(simulation):
    return Counter(sequence.client for sequence in simulation.scheduler.running.values())


def test_a_lone_client_gets_every_slot_and_a_newcomer_starts_in_the_next_step():
    simulation = Simulation(blocks=1000, batch=8)
    add(simulation, A, 100)
    simulation.step()
    assert running(simulation) == {A: 8}
    (newcomer,) = add(simulation, B, 1, max_tokens=1)
    assert simulation.step().preempted == 1 and newcomer in simulation.outputs
    simulation.step()
    assert running(simulation) == {A: 8}


def test_backlogs_split_the_slots_evenly_and_then_preempt_no_more():
    simulation = Simulation(blocks=1000, batch=9)
    for client in (A, B, C):
        add(simulation, client, 20)
        simulation.step()
    assert running(simulation) == {A: 3, B: 3, C: 3}
    assert not any(simulation.step().preempted for _ in range(150))
    assert running(simulation) == {A: 3, B: 3, C: 3} and len(simulation.outputs) == 9


def test_a_client_that_fills_the_cache_gives_up_blocks_in_proportion():
    simulation = Simulation(blocks=100, size=4, batch=32, tokens=1000)
    add(simulation, A, 30, prompt_length=37, max_tokens=3)
    simulation.step()
    assert running(simulation) == {A: 10}
    add(simulation, B, 30, prompt_length=17, max_tokens=3)
    simulation.step()
    assert running(simulation) == {A: 5, B: 10}


def test_a_client_whose_leases_fill_the_cache_does_not_hold_up_a_sequence_that_fits():
    simulation = Simulation(blocks=100, size=4, tokens=1000)
    pinned = add(simulation, A, 4, prompt_length=120, max_tokens=1, keep_blocks=True)
    simulation.step()
    assert list(simulation.scheduler.kept) == pinned[:3]
    for _ in range(3):
        (small,) = add(simulation, B, 1, max_tokens=1)
        simulation.step()
        assert small in simulation.outputs
    simulation.scheduler.remove(pinned[0])
    simulation.step()
    assert list(simulation.scheduler.kept) == pinned[1:]


def test_leases_take_no_more_than_an_even_part_of_the_cache_by_preemption():
    simulation = Simulation(blocks=100, size=4, batch=32, tokens=1000)
    add(simulation, A, 10, prompt_length=33, max_tokens=8)
    simulation.step()
    add(simulation, B, 10, prompt_length=40, max_tokens=1, keep_blocks=True)
    for _ in range(3):
        simulation.step()
    assert len(simulation.scheduler.kept) == 5 and running(simulation) == {A: 5}
    assert not any(simulation.step().preempted for _ in range(3))


def test_leases_cost_a_client_none_of_its_turns_for_a_slot():
    simulation = Simulation(blocks=100, size=4, batch=1, tokens=1000)
    add(simulation, A, 100, max_tokens=1)
    pinned = add(simulation, B, 9, prompt_length=40, max_tokens=1, keep_blocks=True)
    for _ in range(18):
        simulation.step()
    assert list(simulation.scheduler.kept) == pinned and len(simulation.outputs) == 18


def test_with_one_slot_clients_take_turns():
    simulation = Simulation(batch=1)
    first = add(simulation, A, 3, max_tokens=2)
    simulation.step()
    second, third = add(simulation, B, 3, max_tokens=2), add(simulation, C, 1, max_tokens=2)
    for _ in range(13):
        simulation.step()
    assert list(simulation.outputs) == [first[0], second[0], third[0], first[1], second[1], first[2], second[2]]


def test_a_long_prompt_holds_up_no_other_client_and_is_not_held_up_for_ever():
    simulation = Simulation(blocks=1000, tokens=10)
    (long,) = add(simulation, A, 1, prompt_length=200, max_tokens=1)
    simulation.step()
    short = add(simulation, B, 100, prompt_length=10, max_tokens=1)
    simulation.step()
    assert list(simulation.outputs) == short[:1]
    for _ in range(2 * 19):
        simulation.step()
    assert long in simulation.outputs and len(simulation.outputs) == 21


def test_a_client_that_waits_for_an_adapter_slot_does_not_block_the_sequences_that_hold_them():
    holders, is_loaded = set(), False

    def prepare(sequence):
        if sequence.request.adapter is None:
            return Readiness.READY
        if holders - {sequence.request.id}:
            return Readiness.NO_SLOT
        holders.add(sequence.request.id)
        return Readiness.READY if is_loaded else Readiness.LOADING

    scheduler = Scheduler(BlockPool(16, 4), 4, 16, 16, prepare=prepare)
    scheduler.add(SequenceRequest(1, [1], 9, client=A))
    scheduler.add(SequenceRequest(2, [2], 9, client=A, adapter=AdapterSource("a", "a")))
    assert scheduler.schedule().started == [1] and holders == {2}
    scheduler.add(SequenceRequest(3, [3], 9, client=B, adapter=AdapterSource("b", "b")))  # It is ahead, by its share.
    is_loaded = True
    assert scheduler.schedule().started == [2]


requests = st.tuples(
    st.integers(0, 3),  # client
    st.lists(st.integers(0, 1), min_size=1, max_size=12),  # prompt
    st.integers(1, 12),  # max_tokens
    st.booleans(),  # scores its prompt
    st.integers(0, 10),  # step of arrival
)


@settings(max_examples=300)
@given(
    st.lists(requests, min_size=2, max_size=16),
    st.integers(1, 4),
    st.integers(0, 12),
    st.tuples(st.integers(1, 6), st.integers(1, 20), st.integers(1, 8), st.booleans()),
)
def test_however_clients_preempt_each_other_every_sequence_ends_right(rows, size, spare, limits):
    simulation = Simulation(-(-24 // size) + spare, size, *limits)
    scheduler = simulation.scheduler
    for step in range(3000):
        for number, (client, prompt, count, scores, arrival) in enumerate(rows):
            if step == arrival:
                options = {"prompt_logprobs": 0 if scores else None, "client": client}
                scheduler.add(SequenceRequest(number, prompt, count, **options))
        busy = bool(scheduler.running or scheduler.waiting)
        if not busy and step > 10:
            break
        chunks = simulation.step().chunks
        assert bool(chunks) == busy, "no step is wasted"
        assert len(scheduler.running) <= limits[0] and sum(chunk.stop - chunk.start for chunk in chunks) <= limits[1]
        assert sum(chunk.logit_count for chunk in chunks if chunk.logit_count > 1) <= limits[2]

    for number, (_, prompt, count, scores, _) in enumerate(rows):
        alone = list(prompt)
        for _ in range(count):
            alone.append(next_token(alone))
        assert simulation.outputs[number] == alone
        assert simulation.rows[number] == list(range(0 if scores else len(prompt) - 1, len(alone) - 1))
    scheduler.pool.check_idle()

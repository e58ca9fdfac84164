"""What the watchdog concludes from the ranks' posts."""

from megatron_lite.training.supervision.watchdog import diagnose

CALL = "all_reduce of [8] in the group 'tp compute'"
LONGER_TIMEOUT = "--distributed-timeout-minutes"


def post(call=None, error=None, answer=True):
    return {"answer": answer, "call": call, "last": None, "where": "step", "host": "node", "pid": 1, "error": error}


def test_a_failed_call_is_blamed_before_ranks_that_were_merely_computing():
    report = diagnose([post(), post(CALL, "Cuda failure 2 'out of memory'"), post(CALL)], None)
    assert "rank 1 on node, process 1, got an error in the all_reduce" in report
    assert "Rank 1's back end said: Cuda failure 2 'out of memory'" in report
    assert "stalled" not in report and LONGER_TIMEOUT not in report


def test_a_dead_rank_is_blamed_before_the_calls_that_its_death_broke():
    report = diagnose([post(CALL, "Connection reset"), post(answer=False), post(CALL, "Connection reset")], None)
    assert "rank 1 on node, process 1, has died" in report
    assert report.count("Connection reset") == 1 and "Rank 0's back end said" in report
    assert LONGER_TIMEOUT not in report


def test_a_longer_timeout_is_suggested_only_for_a_rank_that_may_be_slow():
    assert LONGER_TIMEOUT in diagnose([post(CALL), post()], None)
    assert LONGER_TIMEOUT in diagnose([post(CALL), None], None)
    assert LONGER_TIMEOUT not in diagnose([post(CALL), post(CALL)], None)

"""Whole programs: replacing Gloo, the report, and leaving."""
import tempfile
import unittest

from launch import SOURCE, handled_counts, python


def unedited(**variables):
    with tempfile.TemporaryDirectory() as folder:
        return python(SOURCE / "tests/python/unedited.py", folder, LMNGR_REPORT="1", **variables)


class Programs(unittest.TestCase):
    def test_an_unedited_script_runs_on_lmngr_when_asked_to(self):
        output = unedited(LMNGR_REPLACE_GLOO="1")
        first, second, third, fourth = handled_counts(output)
        assert first == 3 and second > first + 5 and third == second + 3 and fourth == third + 2, output
        assert ("lmngr: 2 ranks on 1 node, transports: shm\n" in output and
                "lmngr: barrier: 1 handled\nlmngr: allreduce: 2 handled\nlmngr: handled 3" in output), output

    def test_pytorchs_own_checks_can_wrap_it(self):
        assert handled_counts(unedited(LMNGR_REPLACE_GLOO="1", TORCH_DISTRIBUTED_DEBUG="DETAIL"))[-1] > 11

    def test_otherwise_it_loads_nothing_of_lmngr(self):
        assert "lmngr:" not in unedited()

    def test_ranks_may_leave_with_calls_in_flight(self):
        for method in ("spawn", "fork"):
            output = python(SOURCE / "tests/python/spawned.py", method, LMNGR_REPORT="1")
            assert "sums [3]" in output and handled_counts(output) == [3], output

"""lmcoll-bench as a user runs it. BENCH and MPIRUN name the program and its launcher."""
import csv
import os
import subprocess
import unittest
from statistics import geometric_mean

MOVES = "bcast gather gatherv scatter scatterv allgather allgatherv alltoall alltoallv".split()
REDUCTIONS = "reduce allreduce reduce_scatter reduce_scatter_block scan exscan".split()
NEIGHBORS = [f"neighbor_{name}" for name in "allgather allgatherv alltoall alltoallv alltoallw".split()]
EVERY = ["barrier", *MOVES, *REDUCTIONS, "alltoallw", *NEIGHBORS]
ENVIRONMENT = {
    **os.environ, "ASAN_OPTIONS": "detect_leaks=0",  # both MPIs leak
    "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0", "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",  # Open MPI 5's name
}


def bench(words, ranks=2, setup=""):
    """`setup` is shell code that each rank runs first."""
    launcher = [os.environ["MPIRUN"], "-np", str(ranks)] if ranks else []
    command = [*launcher, "sh", "-c", f'{setup}\nexec "$0" "$@"', os.environ["BENCH"], *words.split()]
    return subprocess.run(command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, capture_output=True, text=True,
                          timeout=240)


class Case(unittest.TestCase):
    def lines(self, result):
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout.splitlines()

    def passed(self, result):
        """The names in a table from --csv -c, all of whose rows must have passed."""
        *rows, _ = csv.DictReader(self.lines(result))
        self.assertEqual({row["validation"] for row in rows}, {"Pass"})
        return [row["collective"] for row in rows]

    def refused(self, result, status, message):
        self.assertIn(message, result.stderr)
        self.assertEqual(result.stderr.count("lmcoll-bench: "), 1)
        self.assertEqual(result.returncode, status)
        self.assertNotIn("mean", result.stdout)


class Tables(Case):
    def test_all_covers_every_collective_and_size(self):
        *rows, mean = csv.DictReader(self.lines(bench("all --csv -f -c -m 3:8k --factor 2048 -i 1 -x 0", ranks=3)))
        cells = [("barrier", 0)] + [(name, size) for name in MOVES for size in (3, 6144)]
        cells += [(name, size) for name in REDUCTIONS for size in (4, 8192)]
        self.assertCountEqual([(row["collective"], int(row["bytes"])) for row in rows], cells)
        for row in rows:
            self.assertEqual((row["validation"], row["iterations"]), ("Pass", "1"))
            self.assertTrue(float(row["min_us"]) <= float(row["lmngr_us"]) <= float(row["max_us"]))
            ratio = float(row["host_us"]) / float(row["lmngr_us"])
            self.assertAlmostEqual(float(row["speedup"]), ratio, delta=0.001 + ratio / 50)
        expected = geometric_mean(float(row["host_us"]) / float(row["lmngr_us"]) for row in rows)
        self.assertEqual(mean["collective"], "geomean")
        self.assertAlmostEqual(float(mean["speedup"]), expected, delta=0.001 + expected / 50)

    def test_one_collective_in_osu_layout_and_its_calls_are_ours(self):
        result = bench("scatter -m 4 -i 11 -x 5 --alloc-mem", setup="export LMNGR_REPORT=1")
        lines = self.lines(result)
        self.assertIn("2 ranks, buffers from MPI_Alloc_mem", lines[0])
        self.assertRegex(lines[3], r"^# Size +Avg Latency\(us\) +Host Latency\(us\) +Speed-up$")
        self.assertEqual([line.split()[0] for line in lines[4:-2]], ["1", "2", "4"])
        self.assertRegex(lines[-1], r"^# Geometric mean of the speed-ups: \d+\.\d\d$")
        # At each of 3 sizes: 11 timed calls, 5 to warm up, 1 checked, and a barrier before each of 10 batches.
        self.assertIn(f"lmngr: handled {3 * (11 + 5 + 1 + 10)}, forwarded 0", result.stderr)

    def test_floor(self):
        rows = list(csv.DictReader(self.lines(bench("floor --csv -i 9 -x 1"))))
        self.assertEqual([row["operation"] for row in rows],
                         ["flag_exchange", "barrier", "allreduce", "host_barrier", "host_allreduce"])
        self.assertEqual(rows[0]["ratio"], "1.000")

    def test_native(self):
        rows = list(csv.DictReader(self.lines(bench("native --csv -i 9 -x 1", ranks=3))))
        self.assertEqual([row["operation"] for row in rows], ["blocking", "nonblocking", "persistent"])
        self.assertEqual(rows[0]["ratio"], "1.000")

    def test_derived_teams_and_tagged_messages(self):
        for command, column, names in (
                ("derive -i 9", "operation", ["host", "lmngr"]),
                ("halo -m 4k:8k -i 2 --dimensions 2", "bytes", ["4096", "8192", "worst"]),
                ("in_flight -i 1", "receives", ["in_order", "reversed", "wildcards", "unexpected"])):
            rows = csv.DictReader(self.lines(bench(f"{command} --csv -x 0")))
            self.assertEqual([row[column] for row in rows], names)


class Forms(Case):
    def test_nonblocking_and_neighbourhood_forms(self):
        result = bench("alltoallw,neighbor,nonblocking --csv -c -m 12:12 -i 1 -x 0 --dimensions 2", ranks=3)
        self.assertCountEqual(self.passed(result), ["alltoallw", *NEIGHBORS, *(f"i{name}" for name in EVERY)])

    def test_overlap_follows_from_the_times(self):
        row, _ = csv.DictReader(self.lines(bench("ineighbor_alltoall --csv --overlap -t 2 -m 64k:64k -i 2 -x 0")))
        for prefix, alone in (("", "lmngr_us"), ("host_", "host_us")):
            exposed = (float(row[f"{prefix}overall_us"]) - float(row[f"{prefix}compute_us"])) / float(row[alone])
            self.assertAlmostEqual(float(row[f"{prefix}overlap"]), min(max(100 - 100 * exposed, 0), 100), delta=0.2)
            self.assertGreater(float(row[f"{prefix}compute_us"]), 0)


class Component(Case):
    def test_persistent_forms_and_only_our_side_reaches_the_component(self):
        setup = 'export LMNGR_REPORT=1; exec "$RUN" --component "$0" "$@"'
        result = bench("persistent --csv -c -m 12:12 -i 1 -x 0", ranks=3, setup=setup)
        self.assertCountEqual(self.passed(result), [f"{name}_persistent" for name in EVERY])
        # Each side makes a barrier before each of its 2 batches.
        self.assertIn(f"lmngr: barrier: {2 * len(EVERY)} handled", result.stderr)
        self.assertIn("forwarded 0", result.stderr)

    def test_without_the_component(self):
        self.refused(bench("barrier -i 1"), 1, "under lmngr-run --component")


class Refusals(Case):
    def test_bypassed_drop_in(self):
        result = bench("barrier -i 1", setup='export LD_PRELOAD="$HOST_LIBRARY"')
        self.refused(result, 1, "leads straight to the host MPI")

    def test_forwarded_calls(self):
        result = bench("barrier -i 1", setup="export LMNGR_TRANSPORTS=shm LMNGR_NODE_ID=$$")
        self.refused(result, 1, "passed barrier to the host MPI")
        self.assertNotRegex(result.stdout, r"(?m)^\d")

    def test_persistent_calls_under_the_drop_in(self):
        self.refused(bench("barrier_persistent -i 1"), 1, "only the component runs persistent collectives")

    def test_wrong_result(self):
        spoil = 'export LD_PRELOAD="$SPOIL"'
        self.refused(bench("allreduce -m 16:32 -i 1", setup=spoil), 1, "allreduce of 32 bytes gave a wrong result")
        result = bench("allreduce -m 16:32 -i 2 -c", setup=spoil)
        self.refused(result, 1, "1 of 2 rows had wrong results")
        self.assertRegex(result.stdout, r"\n16 .* Pass\n32 .* Fail\n")

    def test_sizes_and_ranks_that_cannot_run(self):
        self.refused(bench("allreduce -m 1:3"), 2, "must include a multiple of 4 bytes")
        self.refused(bench("alltoall -m 1G"), 2, "keep them under 2 GiB")
        self.refused(bench("floor", ranks=3), 2, "exactly 2 ranks")


class Flags(Case):
    def test_help_and_version(self):
        text = " ".join(self.lines(bench("--help", ranks=0))).split()
        self.assertLessEqual({"all", "neighbor", "nonblocking", "persistent", "floor", "native", *EVERY}, set(text))
        self.assertRegex(self.lines(bench("-v", ranks=0))[0], r"^lmcoll-bench \d+\.\d+\.\d+$")

    def test_bad_input(self):
        cases = {
            "": "give one command", "bcast reduce": "give one command", "broadcast": "no command 'broadcast'",
            "bcast -qf": "no flag '-q'", "bcast --fast": "no flag '--fast'", "bcast -m": "-m needs a value",
            "bcast -i 0": "-i takes a whole number from 1", "bcast -x -1": "-x takes a whole number from 0",
            "bcast -i 99999999999999999999": "-i takes", "bcast --factor 1": "--factor takes a whole number from 2",
            "bcast,ifloor": "no command 'ifloor'", "bcast,": "no command ''", "ibcast -t 1": "-t needs --overlap",
            "ibcast,bcast --overlap": "--overlap is for non-blocking", "neighbor --dimensions 5": "at most 4",
            "bcast -m 8: -m :8 --message-size=1k:1M": "needs at least 2 ranks",
            **{f"bcast -m {sizes}": f"not '{sizes}'" for sizes in ("0:8", "16:8", "8x", "1:2:3", "2G", "x:8")},
        }
        for words, message in cases.items():
            with self.subTest(words):
                self.refused(bench(words, ranks=0), 2, message)


if __name__ == "__main__":
    unittest.main()

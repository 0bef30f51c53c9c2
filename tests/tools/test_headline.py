"""The two commands of bench/headline: their arithmetic on made-up times, and a quick run of each. BUILD names the
build folder."""
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "bench/headline"
sys.path.insert(0, str(FOLDER))
sys.dont_write_bytecode = True

import collectives  # noqa: E402
import programs  # noqa: E402

NEAR, FAR = 0.06, 0.25


def command(name, *words, **environment):
    return subprocess.run([sys.executable, "-B", FOLDER / name, "--build", os.environ["BUILD"], *words], text=True,
                          capture_output=True, timeout=280,
                          env={**os.environ, "OMPI_MCA_odls_base_sigkill_timeout": "0", **environment})


def headlines(rows):
    samples = [sample for name, line in rows for sample in collectives.read_samples(name, "heap", line)]
    return list(collectives.report(samples, ["lmngr", "a", "b"], 0.12))[-2:]


class Arithmetic(unittest.TestCase):
    def test_each_cell_is_set_against_its_own_fastest_peer_in_the_same_state(self):
        rows = [(name, f"a warning\nbarrier 0 {barrier} {state} {state}\nbcast 4096 {bcast} {state} {state}")
                for state, name, barrier, bcast in [(NEAR, "lmngr", 1, 1), (NEAR, "a", 2, 30), (NEAR, "b", 9, 8),
                                                    (FAR, "lmngr", 4, 10), (FAR, "a", 8, 5), (FAR, "b", 9, 6)]]
        rows += [("a", f"barrier 0 0.001 {NEAR} {FAR}")] * 3  # the state changed meanwhile
        self.assertEqual(headlines(rows),
                         ["Heap, cores sharing a cache, 2 of 2 cells: lmngr 4.00x, at worst 2.00x (barrier)",
                          "Heap, cores apart, 2 of 2 cells: lmngr 1.00x, at worst 0.50x (bcast 4 KiB)"])

    def test_a_state_or_a_peer_that_was_not_seen_gives_no_figure(self):
        rows = [(name, f"barrier 0 1 {FAR} {FAR}") for name in ("lmngr", "a")]
        self.assertEqual(headlines(rows), ["Heap, cores sharing a cache: the machine was never in this state",
                                           "Heap, cores apart: too few times to compare; add --rounds"])

    def test_a_seed_draws_one_size_from_each_octave(self):
        def draw(seed, every=1):
            return collectives.draw_cells(seed, every, [])
        cells = draw(1)
        self.assertEqual(len({cell.collective for cell in cells}), 16)
        for name in collectives.COLLECTIVES:
            self.assertEqual([cell.size.bit_length() for cell in cells if cell.collective == name], list(range(4, 25)))
        self.assertEqual(cells, draw(1))
        self.assertLess(len(set(cells) & set(draw(2))), 40)
        self.assertLess(set(draw(1, 4)), set(cells))

    def test_a_programs_speed_up_is_the_median_of_its_pairs(self):
        pairs = [programs.Pair(2, 1), programs.Pair(30, 10), programs.Pair(3, 6)]
        self.assertEqual(programs.row("job", pairs).split(), "job 3.0 6.0 2.00 0.50 to 3.00".split())

    def test_programs_must_give_the_same_answer(self):
        job = programs.Job(*(["printf", f"answer: {value}\\nseconds: 1\\n"] for value in (1, 2)), False)
        with self.assertRaisesRegex(SystemExit, "gives '2' with lmngr, but '1' without"):
            list(programs.time_pairs("job", job, 1))


class Collectives(unittest.TestCase):
    def test_every_mpi_cell_and_kind_of_buffer(self):
        result = command("collectives.py", "--quick", "--rounds", "1", "--apart-above", "0", "--buffers", "both",
                         "--seed", "1", "--every", "3")
        self.assertEqual(result.returncode, 0, result.stderr)
        for buffers in ("Heap", "MPI_Alloc_mem"):
            self.assertRegex(result.stdout, rf"\n{buffers}, cores apart, 106 of 106 cells: lmngr \d+\.\d\dx")
        for mpi in os.environ["MPIS"].split(","):
            self.assertRegex(result.stdout, rf"\nmicroseconds +lmngr .*{mpi}-\d")
        self.assertEqual(len(re.findall(r"(?m)^[a-z_]+ +\d+\.\d\dx", result.stdout)), 2 * 16)

    def test_refusals(self):
        with tempfile.TemporaryDirectory() as empty:
            cases = [(["--mpi", empty], {}, "lacks mpicc or mpirun"), (["--build", empty], {}, "run ./dev build"),
                     (["--host", "lam"], {}, "no MPI suits --host"), (["--rounds", "0"], {}, "from 1 up"),
                     (["--only", "send"], {}, "invalid choice"),
                     (["--quick"], {"LMNGR_FORWARD": "all"}, "lmngr handled no call")]
            for words, environment, message in cases:
                with self.subTest(words):
                    result = command("collectives.py", *words, **environment)
                    self.assertIn(message, result.stderr)
                    self.assertNotEqual(result.returncode, 0)


class Programs(unittest.TestCase):
    def test_petsc_runs_and_a_missing_pytorch_is_explained(self):
        result = command("programs.py", "--quick", "--pairs", "1", "--python", "/bin/false")
        self.assertEqual(result.returncode, 0, result.stderr)
        timed = re.findall(r"(?m)^(\S+)(?: +[\d.]+){4} to [\d.]+ +handled [1-9]", result.stdout)
        self.assertEqual(timed, ["petsc-cg", "petsc-pipecg"])
        self.assertIn("torch-ddp     not run: /bin/false cannot import lmngr.torch", result.stdout)
        self.assertEqual(command("programs.py", "torch-ddp", "--python", "/bin/false").returncode, 1)


class PyTorch(unittest.TestCase):
    def test_both_jobs_run(self):
        python = subprocess.check_output([FOLDER.parents[1] / "tests/python/install-torch", "newest"],
                                         text=True).strip()
        result = command("programs.py", "--quick", "--pairs", "1", "--python", python, "torch-decode", "torch-ddp")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(re.findall(r"(?m)^(\S+)(?: +[\d.]+){4} to", result.stdout), ["torch-decode", "torch-ddp"])


if __name__ == "__main__":
    unittest.main()

"""Running MPI jobs under lmngr. MPI names the host, MPIRUN its launcher, and RUN the words before a program."""
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

LAUNCH_OPTIONS = {
    "openmpi": ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1", "--mca", "pml", "ob1",
                "--mca", "osc", "^ucx", "--mca", "btl", "self,vader", "--mca", "btl_vader_single_copy_mechanism",
                "none"],
    "mpich": [],
}
HOST_SETTINGS = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "UCX_TLS": "sm,self",
                 "ASAN_OPTIONS": "detect_leaks=0"}
RUN = os.environ["RUN"].split("|")
WITH_OWN_VARIABLES = 'IFS="|" read -ra own <<<"$0"; set -f; exec env ${own[${OMPI_COMM_WORLD_RANK:-$PMI_RANK}]} "$@"'


class JobTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name).resolve()

    def launch(self, command, ranks=("", ""), fails=False, **settings):
        """Gives all that the job printed. Each of `ranks` holds one rank's own variables."""
        words = ["-np", str(len(ranks)), "bash", "-c", WITH_OWN_VARIABLES, "|".join(ranks), *command]
        launcher = ["timeout", "-k", "5", "120", os.environ["MPIRUN"], *LAUNCH_OPTIONS[os.environ["MPI"]]]
        job = subprocess.run(launcher + words, env={**os.environ, **HOST_SETTINGS, **settings}, cwd=self.folder,
                             text=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.assertNotEqual(job.returncode, 124, job.stdout)
        self.assertEqual(job.returncode != 0, fails, job.stdout)
        return job.stdout.replace("\0", "")  # Open MPI 5 ends its own messages with one

    def run_steps(self, steps, **settings):
        """Runs program.c with the report on."""
        return self.launch([*RUN, os.environ["PROGRAM"], *steps.split()], **{"LMNGR_REPORT": "1", **settings})

    def assert_lines(self, output, *patterns):
        for pattern in patterns:
            self.assertRegex(output, re.compile(f"^lmngr: {pattern}$", re.MULTILINE))

    def assert_totals(self, output, handled, forwarded):
        lines = [line for line in output.splitlines() if line.startswith("lmngr:")]
        self.assertEqual(lines[-1:], [f"lmngr: handled {handled}, forwarded {forwarded}"], output)

"""./dev on a toy project, with stand-ins for the package tools."""
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

PROJECT = """cmake_minimum_required(VERSION 3.20)
project(toy NONE)
enable_testing()
add_custom_target(tests-asan)
add_custom_target(tests-tsan)
add_test(good true)
add_test(bad sh -c "seq 30; false")
add_test(absent no-such-program)
add_test(skips sh -c "exit 77")
add_test(hides printf "[SKIP] a::b: why\\\\n[SKIP] a::filtered: Test is disabled\\\\n")
set_tests_properties(good PROPERTIES LABELS asan)
set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 77)
"""
STAND_INS = {
    "dpkg-query": 'case " $LACKING " in *" $4 "*) exit 1 ;; esac; echo installed',
    "apt-get": 'echo "apt-get $*"',
    "sudo": 'printf "sudo "; exec "$@"',
    "id": 'echo "${USER_ID-0}"',
}


class Dev(unittest.TestCase):
    def setUp(self):
        self.root = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.root)
        shutil.copy(Path(__file__).parents[2] / "dev", self.root)
        (self.root / "CMakeLists.txt").write_text(PROJECT)
        for name, code in STAND_INS.items():
            (self.root / name).write_text(f"#!/bin/sh\n{code}\n")
            (self.root / name).chmod(0o755)

    def dev(self, *words, **variables):
        environment = {**os.environ, "PATH": f"{self.root}:{os.environ['PATH']}", "CI": "", **variables}
        return subprocess.run([self.root / "dev", *words], env=environment, capture_output=True, text=True)

    def outcome(self, *words, **variables):
        result = self.dev(*words, **variables)
        return result.returncode, result.stdout.splitlines()[-1]

    def test_counts(self):
        self.assertEqual(self.outcome("test"), (1, "2 passed, 2 failed, 2 skipped"))
        self.assertEqual(self.outcome("test", "good|skips"), (0, "1 passed, 0 failed, 1 skipped"))
        self.assertEqual(self.outcome("sanitize"), (0, "1 passed, 0 failed, 0 skipped"))
        self.assertEqual(self.outcome("test", "hides", CI="true"), (1, "1 passed, 1 failed, 0 skipped"))

    def test_the_summary_repeats_how_a_failed_test_ended(self):
        summary = self.dev("test", "good|bad").stdout.partition("The following tests FAILED")[2]
        self.assertRegex(summary, r"bad \.+\*+Failed.*\n    11\n(    \d+\n){18}    30\nFailed: build: bad")

    def test_a_failed_build_fails(self):
        (self.root / "CMakeLists.txt").write_text(PROJECT + "add_custom_target(broken ALL false)")
        self.assertEqual(self.outcome("test", "good"), (1, "0 passed, 1 failed, 0 skipped"))

    def test_installs_only_what_is_missing_and_needed(self):
        self.assertNotIn("apt-get", self.dev("build", LACKING="lammps").stdout)
        output = self.dev("build", LACKING="lammps cmake liburing-dev").stdout
        self.assertIn("Installing cmake liburing-dev\n", output)
        self.assertRegex(output, r"\napt-get .*install .*-recommends cmake liburing-dev\n")
        self.assertRegex(self.dev("build", LACKING="cmake", USER_ID="1000").stdout, r"\nsudo apt-get .*install")

    def test_unknown_command(self):
        result = self.dev("tset")
        self.assertEqual(result.returncode, 2)
        self.assertIn("Usage: ./dev COMMAND", result.stderr)


if __name__ == "__main__":
    unittest.main()

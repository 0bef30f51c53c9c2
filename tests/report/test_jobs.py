"""The report and LMNGR_FORWARD in real jobs, under one host and front end."""
import json
import os
import subprocess
import unittest
from pathlib import Path

from jobs import RUN, JobTest

SAMPLE = Path(__file__).parent / "format-1/lmngr.json"
BY_RULE = r"forwarded \(a rule in LMNGR_FORWARD\)"


def shape(value, path=""):
    """The path and type of each value in a JSON document."""
    if isinstance(value, dict):
        return {found for key, inner in value.items() for found in shape(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for inner in value for found in shape(inner, path)}
    return {(path, type(value))}


class Report(JobTest):
    def test_it_covers_all_ranks_and_shows_who_waited(self):
        output = self.run_steps("workers allreduce:8:30 late allreduce:1000 bcast:65:2", ranks=[""] * 3,
                                LMNGR_FORWARD="none", LMNGR_REPORT_FILE="report.json")
        self.assert_lines(output, "3 ranks on 1 node, transports: shm", "allreduce: 31 handled",
                          r"allreduce +<=64 +lmngr +2 +30 .*%", r"allreduce +<=4k +lmngr +2 +1 .*%",
                          r"bcast +<=64 +lmngr +2 +2 .*%", r"collectives took [0-9.]+% of the wall time, .*")
        self.assert_totals(output, 33, 0)
        report = json.loads((self.folder / "report.json").read_text())
        row, = (row for row in report["collectives"] if row["from_bytes"] == 513)
        self.assertEqual((row["to_bytes"], row["calls"]), (4096, {"least": 1, "most": 1, "total": 2}))
        self.assertEqual(row["ns"]["least"] + row["ns"]["most"], row["ns"]["total"])
        self.assertLess(row["ns"]["least"], row["ns"]["most"])
        self.assertLess(row["ns"]["most"], report["wall_ns"]["most"])
        self.assertGreater(report["wall_ns"]["most"], 200e6)
        share = 100 * row["ns"]["total"] / report["wall_ns"]["total"]
        self.assert_lines(output, f"allreduce +<=4k .* {row['ns']['most'] / 1e6:.3f} +{share:.1f}%")

    def test_two_runs_are_saved_and_compared(self):
        steps = "cd barrier:0:3 allreduce:8:20 bcast:64 bcast:68 gather:40000 gatherv:40 allreduce:3000000"
        for forward in "all", "none,barrier":
            output = self.run_steps(steps, LMNGR_REPORT="0", LMNGR_FORWARD=forward, SLURM_JOB_ID=forward[:3],
                                    LMNGR_REPORT_FILE="%e 100%%-%j.json")
            self.assertNotIn("lmngr", output)
        files = sorted(self.folder.iterdir())
        name = Path(os.environ["PROGRAM"]).name
        self.assertEqual([file.name for file in files], [f"{name} 100%-all.json", f"{name} 100%-non.json"])
        host, ours = (json.loads(file.read_text()) for file in files)
        self.assertEqual([(report["handled"], report["forwarded"]) for report in (host, ours)], [(0, 28), (25, 3)])
        for report in host, ours:
            self.assertEqual([(row["function"], row["to_bytes"], row["calls"]["total"], row["ns"]["least"] > 0)
                              for row in report["collectives"] if row["size_is_shared"]],
                             [("barrier", 64, 6, True), ("bcast", 64, 2, True), ("bcast", 512, 2, True),
                              ("allreduce", 64, 40, True), ("allreduce", None, 2, True), ("gather", 262144, 2, True)])
        self.assertEqual(ours["format"], 1)
        self.assertLessEqual(shape(json.loads(SAMPLE.read_text())), shape(ours))
        comparison = subprocess.check_output([os.environ["COMPARE"], *files], text=True)
        self.assertRegex(comparison, r"\nallreduce +0-64 +40 ")
        self.assertRegex(comparison, "it takes 3 runs of each side")

    def test_abort_leaves_the_callers_report(self):
        self.run_steps("allreduce:8:5 abort", fails=True, LMNGR_FORWARD="none",
                       LMNGR_REPORT_FILE="report.json")
        report = json.loads((self.folder / "report.json").read_text())
        self.assertEqual([report[key] for key in ("aborted_by", "ranks", "ranks_covered", "handled")], [1, 2, 1, 5])

    def test_a_file_that_cannot_be_written_is_named_and_the_report_printed(self):
        for pattern, message in (("absent/r.json", ".*/absent/r.json, which cannot be written: No such file.*"),
                                 ("r-%x.json", '.*"%x", which is none of %j.*'), (".", ".* names the folder .*"),
                                 ("/dev/full", ".*cannot be written: No space.*")):
            output = self.run_steps("barrier", LMNGR_REPORT="0", LMNGR_FORWARD="none", LMNGR_REPORT_FILE=pattern)
            self.assert_lines(output, message)
            self.assert_totals(output, 1, 0)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_programs_name_stays_text(self):
        for name, shown in ('größe "漢" 🙂'.encode(),) * 2, (b"a\xe9\xed\xa0\x80\xc3", ("a" + "\ufffd" * 5).encode()):
            program = os.fsdecode(os.fsencode(self.folder) + b"/" + name)
            os.symlink(os.environ["PROGRAM"], program)
            self.launch([*RUN, program, "barrier"], LMNGR_REPORT_FILE="report.json")
            self.assertEqual(json.loads((self.folder / "report.json").read_bytes())["program"].encode(), shown)

    def test_rank_0_decides(self):
        output = self.run_steps("barrier", ranks=["LMNGR_REPORT=1", ""], LMNGR_REPORT="0", LMNGR_FORWARD="none")
        self.assert_lines(output, "barrier +<=64 +lmngr +2 +1 .*")
        self.assertNotIn("lmngr", self.run_steps("barrier", ranks=["LMNGR_REPORT=0", ""]))


class Rules(JobTest):
    def test_all_ranks_match_a_size_alike(self):
        """V-blocks straddle the bound. A bcast or gather may have room to spare, so sizes leave those alone."""
        steps = "allreduce:1020 allreduce:1024:2 bcast:1020 bcast:1024:2 gather:1020 gather:1024:2 iallreduce:1020"
        output = self.run_steps(steps + " iallreduce:1024:2 allgatherv:508 allgatherv:512:2 gatherv:512 barrier",
                                ranks=["LMNGR_FORWARD=none,*:1k-", "LMNGR_FORWARD=ALL:>1023;None"])
        for function in "allreduce", "iallreduce", "allgatherv":
            self.assert_lines(output, f"{function}: 1 handled", f"{function}: 2 {BY_RULE}")
        self.assert_totals(output, 11, 6)

    def test_nodes_are_the_communicators(self):
        output = self.run_steps("allreduce:8:2 bcast:8 pairs allreduce:8:3", LMNGR_TRANSPORTS="shm,p2p",
                                ranks=[f"LMNGR_NODE_ID={node}" for node in "aabb"],
                                LMNGR_FORWARD="none,allreduce:nodes=2-")
        self.assert_lines(output, "allreduce: 3 handled", f"allreduce: 2 {BY_RULE}", "allreduce +<=64 +both +4 +5 .*")
        self.assert_totals(output, 4, 2)

    def test_reproducible_reductions_stay(self):
        output = self.run_steps("allreduce:8 bcast:8:2", LMNGR_FORWARD="*", LMNGR_REPRODUCIBLE="1")
        self.assert_lines(output, "allreduce: 1 handled")
        self.assert_totals(output, 1, 2)

    def test_a_bad_rule_is_named_once_and_the_program_runs(self):
        output = self.run_steps("allreduce:8", LMNGR_FORWARD="bcast,alreduce:1k-", LMNGR_REPORT="0")
        self.assertEqual(output.count("lmngr:"), 1, output)
        self.assert_lines(output, 'all collectives go to the host MPI: .*"alreduce:1k-".* nearest word is allreduce')

    def test_ranks_that_differ_are_told(self):
        output = self.run_steps("allreduce:8", ranks=["", "", "LMNGR_FORWARD=all"])
        self.assert_lines(output, '.*on rank 2, LMNGR_FORWARD is "all", which differs from rank 0\'s "auto".*')
        self.assert_totals(output, 0, 1)


if __name__ == "__main__":
    unittest.main()

"""What only the component does. tests/mpi and tests/report run through it too."""
import os
import subprocess
import unittest

from jobs import RUN, JobTest

PATH = f"{os.environ['COMPONENT_FOLDER']}:SYSTEM_DEFAULT:USER_DEFAULT"


class Loading(JobTest):
    def test_ompi_info_shows_it_with_its_priority(self):
        info = subprocess.check_output([os.environ["OMPI_INFO"], "--param", "coll", "lmngr"], text=True,
                                       env={**os.environ, "OMPI_MCA_mca_base_component_path": PATH})
        self.assertIn("MCA coll: lmngr (", info)
        self.assertIn('"coll_lmngr_priority" (current value: "95"', info)

    def test_a_parameter_file_turns_it_on_with_nothing_preloaded(self):
        line = f"mca_base_component_path = {PATH}\n"
        if os.environ["HOST_VERSION"].startswith("4."):
            (self.folder / "openmpi-mca-params.conf").write_text(line)
        else:
            (self.folder / "openmpi-mca-params-override.conf").write_text(line)
        command = [os.environ["PROGRAM"], "allreduce:8:5"]
        settings = {"OPAL_SYSCONFDIR": str(self.folder), "LMNGR_REPORT": "1"}
        self.assert_totals(self.launch(command, **settings), 5, 0)
        self.assertNotIn("lmngr", self.launch(command, LMNGR_MPI="none", **settings))
        self.assertNotIn("lmngr:", self.launch(command, OMPI_MCA_coll="^lmngr", **settings))
        self.assertNotIn("lmngr:", self.launch(command, OMPI_MCA_coll_lmngr_priority="-1", **settings))

    def test_it_stands_aside_for_the_preload(self):
        output = self.launch([RUN[0], os.environ["PROGRAM"], "allreduce:8:5"], LMNGR_REPORT="1",
                             LMNGR_REPORT_FILE="report.json", OMPI_MCA_mca_base_component_path=PATH)
        self.assertEqual(output.count("lmngr: handled"), 1, output)
        self.assert_totals(output, 5, 0)
        self.assertIn('"front_end": "preload"', (self.folder / "report.json").read_text())

    def test_configuring_says_when_the_headers_are_missing(self):
        (self.folder / "ompi-c.pc").write_text(
            "Name: Open MPI\nDescription: without development headers\nVersion: 4.1.4\n"
            f"Cflags: -I{self.folder}\nLibs: {os.environ['HOST_LIBS'].replace('|', ' ')}\n")
        cmake = subprocess.run([os.environ["CMAKE"], "-S", os.environ["SOURCE"], "-B", self.folder / "build",
                                "-DLMNGR_BUILD_TESTS=OFF", *os.environ["CMAKE_FLAGS"].split("|")],
                               text=True, capture_output=True, env={**os.environ, "PKG_CONFIG_PATH": str(self.folder)})
        self.assertEqual(cmake.returncode, 0, cmake.stderr)
        self.assertRegex(cmake.stderr, "has no development headers .* mca_coll_lmngr.so is not built")


class Calls(JobTest):
    def run_cases(self, cases, ranks=3, **settings):
        return self.launch([*RUN, os.environ["REQUESTS"], *cases.split()], [""] * ranks,
                           **{"LMNGR_REPORT": "1", "LMNGR_FORWARD": "none", **settings})

    def test_requests_mix_with_open_mpis(self):
        for settings in {}, {"LMNGR_TRANSPORTS": "p2p"}:
            with self.subTest(**settings):
                output = self.run_cases("mix first_call persistent inside_recv", **settings)
                self.assert_lines(output, "iallreduce: 50 handled", "allreduce_init: 1 handled", "ibcast: 1 handled")
                self.assert_totals(output, 153, 0)

    def test_threads_are_woken(self):
        for progress_thread in "0", "1":
            output = self.run_cases("threads mix persistent", ranks=2, LMNGR_PROGRESS_THREAD=progress_thread)
            self.assert_totals(output, 252, 0)

    def test_open_mpis_own_collectives_are_run_but_not_counted(self):
        output = self.run_cases("internal")
        self.assert_lines(output, "the host's own collectives: [1-9][0-9]+ run.*")
        self.assert_totals(output, 1, 0)

    def test_a_forwarded_call_stays_with_the_module_below(self):
        """basic makes an allreduce of a reduce and a bcast, and han on one node replaces itself in the first call."""
        for settings in {"OMPI_MCA_coll": "lmngr,basic,libnbc,self"}, {"OMPI_MCA_coll_han_priority": "80"}:
            with self.subTest(**settings):
                output = self.run_steps("allreduce:8:3 bcast:8:2 iallreduce:8", ranks=[""] * 3,
                                        LMNGR_FORWARD="none,*allreduce", **settings)
                self.assertNotIn("the host's own", output)
                self.assert_totals(output, 2, 4)

    def test_a_module_above_passes_calls_on(self):
        output = self.run_steps("bcast:4000:3", LMNGR_FORWARD="none", OMPI_MCA_coll_sync_priority="99",
                                OMPI_MCA_coll_sync_barrier_before="100")
        self.assert_lines(output, "the host's own collectives: 3 run.*")

    def test_abort_prints_the_report(self):
        output = self.run_steps("allreduce:8:4 abort", fails=True, LMNGR_FORWARD="none")
        self.assert_lines(output, "rank 1 of 2 called MPI_Abort, .*")
        self.assert_totals(output, 4, 0)


class Sessions(JobTest):
    def test_sessions_are_forwarded(self):
        for words, totals in ([], (0, 2)), (["world"], (1, 2)):
            output = self.launch([*RUN, os.environ["SESSIONS"], *words], LMNGR_REPORT="1", LMNGR_FORWARD="none")
            self.assertIn("MPI Sessions", output)
            self.assert_totals(output, *totals)


if __name__ == "__main__":
    unittest.main()

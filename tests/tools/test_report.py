"""The table and plot that end ./dev bench."""
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

REPORT = Path(__file__).parents[2] / "bench/coll/report.py"
HEADING = "collective,bytes,lmngr_us,host_us,speedup\n"
RUN = HEADING + "barrier,0,1,2,2\nbcast,8,1,8,8\nbcast,1024,2,1,0.5\ngeomean,,,,2\n"


class Report(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.svg = Path(folder.name) / "plot.svg"

    def report(self, text):
        return subprocess.run([sys.executable, REPORT, self.svg, "--title", "A & B"], input=text, text=True,
                              capture_output=True)

    def test_table_and_plot(self):
        table = self.report(RUN).stdout
        self.assertRegex(table, r"8 B +1 KiB +mean\nbarrier +2.00 +2.00\nbcast +8.00 +0.50 +2.00\n")
        self.assertIn("Geometric mean 2.00, lowest 0.50, highest 8.00", table)
        barrier, fast, slow = (dot.attrib for dot in ElementTree.parse(self.svg).iterfind(".//{*}circle"))
        self.assertLess(float(fast["cx"]), float(slow["cx"]))
        self.assertAlmostEqual(float(barrier["cy"]), (float(fast["cy"]) + float(slow["cy"])) / 2, delta=0.1)
        self.assertLess(float(fast["cy"]), float(slow["cy"]))
        self.assertNotEqual(fast["fill"], slow["fill"])

    def test_one_cell(self):
        for row in "barrier,0,1,2,2", "bcast,8,1,2,2":
            self.assertEqual(self.report(f"{HEADING}{row}\ngeomean,,,,2\n").returncode, 0)

    def test_unfinished_or_foreign_input_leaves_the_old_plot(self):
        self.svg.write_text("old")
        for text in "", RUN[:RUN.index("geomean")], HEADING + "bcast,8\n", "# a table\n8 1.0\n":
            result = self.report(text)
            self.assertEqual(result.returncode, 1)
            self.assertIn("expected the whole output of lmcoll-bench --csv", result.stderr)
        self.assertEqual(self.svg.read_text(), "old")


if __name__ == "__main__":
    unittest.main()

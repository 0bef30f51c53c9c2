"""lmngr-info, lmngr-bench, the examples and the options page, as a user meets them."""
import csv
import json
import os
import random
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

BIN = Path(os.environ["BIN"])
ROOT = Path(__file__).resolve().parents[2]


def run(program, *args, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LMNGR_")}
    return subprocess.run([BIN / program, *args], env={**environment, **variables}, capture_output=True, text=True,
                          timeout=200)


def by_name(items):
    return {item["name"]: item for item in items}


class Info(unittest.TestCase):
    def test_json_has_the_machine_and_the_values_in_force(self):
        result = run("lmngr-info", "--json", LMNGR_BLOCK_SIZE="2 MB", LMNGR_MAX_PINNED="32k",
                     LMNGR_NODE_ID='a"\\\t\u00e9\udcff')
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        report = json.loads(result.stdout)
        options = by_name(report["options"])
        self.assertEqual(options["LMNGR_BLOCK_SIZE"]["bytes"], 2 << 20)
        self.assertEqual(options["LMNGR_NODE_ID"]["value"], 'a"\\\t\u00e9\ufffd')
        self.assertEqual(report["limits"]["pinned_budget"], 32768)
        self.assertIn(10, [node["distance"] for node in report["numa_nodes"]])
        self.assertTrue(by_name(report["features"])["shared_memory"]["works"])
        self.assertLessEqual({"libfabric", "membarrier", "shared_huge_pages"}, set(by_name(report["features"])))

    def test_a_feature_that_fails_has_a_cause_and_a_remedy(self):
        report = json.loads(run("lmngr-info", "--json", LMNGR_MAX_PINNED="1").stdout)
        feature = by_name(report["features"])["io_uring"]
        self.assertFalse(feature["works"])
        self.assertTrue(feature["cause"] and feature["remedy"])

    def test_a_synthetic_machine_is_shown(self):
        result = run("lmngr-info", HWLOC_SYNTHETIC="node:3 core:2 pu:1")
        self.assertRegex(result.stdout, r"node2 +cpus: 4-5,")

    def test_a_bad_value_fails_and_is_named(self):
        result = run("lmngr-info", "--json", LMNGR_LIST_SIZE="lots")
        self.assertEqual(result.returncode, 1)
        self.assertIn('LMNGR_LIST_SIZE is "lots"', result.stderr)
        self.assertIn("error", by_name(json.loads(result.stdout)["options"])["LMNGR_LIST_SIZE"])

    def test_misspelt_names_get_one_warning_each_with_the_nearest(self):
        result = run("lmngr-info", LMNGR_BLOKSIZE="1", lmngr_report="1", LMNGR_TRANSPORT="shm")
        self.assertEqual(result.returncode, 0)
        self.assertEqual(sorted(re.findall(r"lmngr: (\w+) is not an option.* (\w+)\n", result.stderr)),
                         [("LMNGR_BLOKSIZE", "LMNGR_BLOCK_SIZE"), ("LMNGR_TRANSPORT", "LMNGR_TRANSPORTS"),
                          ("lmngr_report", "LMNGR_REPORT")])

    def test_the_options_page_matches_the_table(self):
        wanted = []
        for option in json.loads(run("lmngr-info", "--json").stdout)["options"]:
            default = f"`{option['default']}`" if option["default"] else "unset"
            choices = option.get("choices", "").replace(",", "`, `")
            meaning = option["meaning"] + (f": `{choices}`" if choices else "")
            wanted.append(f"| `{option['name']}` | {default} | {meaning} |")
        page = (ROOT / "docs/options.md").read_text().splitlines()
        rows = [line for line in page if line.startswith("| `LMNGR_")]
        self.assertEqual(rows, wanted, "the table in docs/options.md should read:\n" + "\n".join(wanted))


class Library(unittest.TestCase):
    def test_it_does_not_load_libfabric(self):
        loaded = subprocess.run(["ldd", os.environ["LIBRARY"]], capture_output=True, text=True, check=True).stdout
        self.assertIn("libhwloc", loaded)
        self.assertNotIn("libfabric", loaded)


class Bench(unittest.TestCase):
    def test_it_reports_each_case(self):
        result = run("lmngr-bench", "--csv", "-r", "1", "-m", "1", "pool", "register")
        self.assertEqual(result.returncode, 0, result.stderr)
        rows = list(csv.DictReader(result.stdout.splitlines()))
        self.assertLessEqual({"lmngr", "lmngr, a million blocks", "mutex free list", "malloc", "shared memory"},
                             {row["case"] for row in rows})
        self.assertTrue(all(float(row["value"]) > 0 for row in rows))
        overhead, = [float(row["value"]) for row in rows if row["unit"] == "bytes"]
        self.assertLessEqual(overhead, 64)

    def test_bad_arguments_are_named(self):
        for program, args, words in [("lmngr-bench", ["poll"], '"poll"'), ("lmngr-bench", ["-t", "0"], "--threads"),
                                     ("lmngr-bench", ["-r", "x"], "--rounds"), ("lmngr-info", ["--jsno"], "--jsno")]:
            result = run(program, *args)
            self.assertEqual((result.returncode, result.stdout), (2, ""))
            self.assertIn(words, result.stderr)


class Examples(unittest.TestCase):
    def test_blocks(self):
        self.assertEqual(run("example-blocks").stdout, "hello from another process\n")

    @unittest.skipUnless(os.environ["WITH_URING"] == "1", "built without liburing")
    def test_file_copy(self):
        for size in 0, 1, 65536, 3_000_001:
            with tempfile.TemporaryDirectory() as folder:
                source, copy = Path(folder, "source"), Path(folder, "copy")
                source.write_bytes(random.Random(size).randbytes(size))
                result = run("example-file-copy", source, copy)
                if "io_uring is not available" in result.stderr:
                    self.skipTest(result.stderr)
                self.assertEqual(result.returncode, 0, result.stderr)
                self.assertEqual(run("example-file-copy", copy, source).returncode, 1)
                self.assertEqual(copy.read_bytes(), source.read_bytes())
                self.assertEqual(copy.stat().st_size, size)


if __name__ == "__main__":
    unittest.main()

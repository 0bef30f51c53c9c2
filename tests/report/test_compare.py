"""lmngr-compare. The reports in format-1/ stand for what users have stored: never change them."""
import json
import os
import random
import subprocess
import tempfile
import unittest
from pathlib import Path

HOST, OURS = (Path(__file__).parent / f"format-1/{name}.json" for name in ("host", "lmngr"))
SPOILT = [None, -1, 0, 1e400, 10**400, "", [1], {}, True]


class Compare(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.file = Path(folder.name) / "run.json"

    def compare(self, *files):
        return subprocess.run([os.environ["COMPARE"], *files], text=True, capture_output=True)

    def with_bytes(self, data):
        self.file.write_bytes(data)
        return self.compare(HOST, self.file)

    def write_runs(self, name, factors, noise, fields):
        """Copies of the host's run, which took these multiples of its times, each with its noise."""
        for index, scale in enumerate(noise):
            report = {**json.loads(HOST.read_text()), **fields}
            report["wall_ns"] = {"most": report["wall_ns"]["most"] + index}
            for row in report["collectives"]:
                factor = 1 if factors is None else factors.get((row["function"], row["from_bytes"]), 0.5)
                row["forwarded"] *= factors is None
                row["ns"]["total"] = int(row["ns"]["total"] * factor * scale)
            path = self.file.with_name(f"{name}-{index}.json")
            path.write_text(json.dumps(report))
            yield path

    def with_factors(self, factors, noise=(1, 1.01, 0.99), host_noise=(1, 1.01, 0.99), **fields):
        files = [*self.write_runs("host", None, host_noise, {}),
                 *self.write_runs("ours", factors, noise, {"forward": "auto", "nodes": 1, **fields})]
        files[0], files[-1] = files[-1], files[0]
        return self.compare(*files).stdout

    def test_format_1_is_read_in_either_order(self):
        result = self.compare(HOST, OURS)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertEqual(result.stdout, self.compare(OURS, HOST).stdout)
        self.assertEqual(result.stdout.replace(f"{HOST.parent}/", ""), (HOST.parent / "comparison.txt").read_text())

    def test_gains_follow_the_times(self):
        total = sum(row["ns"]["total"] for row in json.loads(HOST.read_text())["collectives"] if row["blocking"])
        output = self.with_factors({})
        self.assertIn(f"a rank gained {total / 2 / 2 / 1e6:.3f} ms", output)
        self.assertRegex(output, r"\nallreduce +0-64 +\d+ +[0-9.]+ +2% +[0-9.]+ +2% +2.00 +\+")
        self.assertIn("The host won nothing", output)

    def test_the_rule_joins_classes_keeps_old_rules_and_is_accepted(self):
        losses = {("allreduce", 32769): 3, ("allreduce", 262145): 3, ("allreduce", 2097153): 3, ("bcast", 0): 9,
                  ("barrier", 0): 9, ("gatherv", 0): 9, ("gatherv", 65): 9, ("allreduce", 0): 1.05,
                  ("iallreduce", 0): 99}
        for nodes, reach in (1, ":nodes=1"), (4, ":nodes=2-4"):
            rule = "scan:>1k," + ",".join(name + reach for name in ("allreduce:32769-", "barrier", "bcast", "gatherv"))
            output = self.with_factors(losses, forward="none,scan:>1k", nodes=nodes)
            self.assertEqual(output.splitlines()[-1], f"LMNGR_FORWARD='{rule}'")
            subprocess.run([os.environ["SHOW_RULES"], rule], check=True, stdout=subprocess.DEVNULL)

    def test_a_difference_within_the_spread_gives_no_rule(self):
        losses = {("allreduce", 0): 2}
        self.assertIn("LMNGR_FORWARD=allreduce:0-64:nodes=1", self.with_factors(losses))
        for noise in {"noise": (1, 1.4, 0.8)}, {"host_noise": (1, 2.2, 0.9)}:
            output = self.with_factors(losses, **noise)
            self.assertRegex(output, r"\nallreduce +0-64 .* within the spread\n")
            self.assertIn("The host won nothing", output)

    def test_noise_alone_gives_no_rule(self):
        generator = random.Random(2)
        alike = {(row["function"], row["from_bytes"]): 1 for row in json.loads(HOST.read_text())["collectives"]}
        for _ in range(8):
            noises = [[generator.lognormvariate(0, 0.5) for _ in range(4)] for _ in range(2)]
            self.assertIn("The host won nothing", self.with_factors(alike, *noises))

    def test_too_few_runs_give_no_rule(self):
        self.assertIn("it takes 3 runs of each side", self.with_factors({("bcast", 0): 9}, noise=(1, 1)))
        self.assertIn("it takes 3 runs of each side", self.compare(*[HOST, OURS] * 3).stdout)

    def test_a_name_is_shown_in_any_locale(self):
        self.file.write_text(json.dumps({**json.loads(OURS.read_text()), "program": "größe"}))
        for encoding, shown in ("utf-8", "größe"), ("ascii", r"gr\xf6\xdfe"):
            output = subprocess.check_output([os.environ["COMPARE"], HOST, self.file],
                                             env={**os.environ, "PYTHONIOENCODING": encoding})
            self.assertIn(f": {shown} on 2 ranks".encode(), output)

    def test_a_loss_too_small_to_matter_gives_no_rule(self):
        self.assertIn("The host won nothing", self.with_factors({("bcast", 0): 9}, wall_ns={"most": 10**15}))

    def test_runs_that_are_not_alike_give_no_rule(self):
        for fields, reason in (({"ranks": 4, "ranks_covered": 4}, "one run had 2 ranks and another 4"),
                               ({"ranks_covered": 1}, "covers only 1 of its 2 ranks"),
                               ({"program": "other"}, "and another of other")):
            self.assertIn(reason, self.with_factors({("bcast", 0): 9}, **fields).splitlines()[-1])
        self.assertIn("no run was made with LMNGR_FORWARD=all", self.compare(OURS, OURS).stdout)
        self.assertIn("lmngr ran no call", self.compare(HOST, HOST).stdout)

    def test_other_encodings_and_new_fields_change_nothing(self):
        text = OURS.read_text()
        expected = self.with_bytes(text.encode()).stdout
        for data in (text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16"),
                     json.dumps({"later": [1], **json.loads(text)}).encode()):
            self.assertEqual(self.with_bytes(data).stdout, expected)

    def assert_refused(self, result, message):
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertRegex(result.stderr, f"^lmngr-compare: {self.file} {message}.*\n$")

    def test_damaged_and_foreign_files_are_named(self):
        self.assert_refused(self.compare(HOST, self.file), "cannot be read: No such file")
        good = OURS.read_bytes()
        for data, message in ((b"", "is empty"), (good[:len(good) // 2], "is damaged or cut short"),
                              (b"lmngr: handled 3, forwarded 0\n", "is not an lmngr report"),
                              (b'{"format": 1}', "is not an lmngr report"), (b"[" * 100000, "is not an lmngr report"),
                              (b"\x7fELF\xff\xfe\x00", "is not an lmngr report"),
                              (good.replace(b'"format": 1', b'"format": 2'), "has format 2.*use a later lmngr"),
                              (good.replace(b'"ns"', b'"us"'), 'is damaged: it lacks the field "ns.total"'),
                              (good.replace(b'"ranks": 2', b'"ranks": true'), 'is damaged: .*"ranks" cannot be true'),
                              (good.replace(b'"bcast"', b'"a;b"'), "is damaged: .* is not a collective")):
            self.assert_refused(self.with_bytes(data), message)

    def test_no_spoilt_field_gives_a_traceback(self):
        generator = random.Random(1)
        for _ in range(25):
            report = json.loads(OURS.read_text())
            row = generator.choice(report["collectives"])
            parent = generator.choice([report, row, row, row["ns"], row["calls"]])
            parent[generator.choice(sorted(parent))] = generator.choice(SPOILT)
            result = self.with_bytes(json.dumps(report).encode())
            if result.returncode != 0:
                self.assert_refused(result, "(is|has) ")


if __name__ == "__main__":
    unittest.main()

"""Every test of PyTorch's own distributed_test that passes on Gloo passes with lmngr in its place.

Ranks are forked rather than spawned, and a test runs on Gloo only if it has failed on lmngr.
"""
import multiprocessing
import os
import pathlib
import sys
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor

from ranks import fork, join

RANKS, AT_ONCE = 3, 4
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), OMP_NUM_THREADS="1")

import _lmngr_torch.gloo  # noqa: E402
import lmngr.torch  # noqa: E402
import torch._dynamo  # noqa: E402, F401 (once for all ranks)
from torch.testing._internal.common_distributed import TEST_SKIPS  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402


def make_suite():
    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        pass

    return Suite


def run_rank(name, rank, folder, replaces):
    with open(folder / f"log{rank}", "w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)
    os.environ["TEMP_DIR"] = str(folder)
    distributed_test.INIT_METHOD = f"file://{folder}/init_dir/shared"
    if replaces:
        _lmngr_torch.gloo.replace()
    pipe = multiprocessing.Pipe()
    try:
        make_suite()._run(rank, name, str(folder / "store"), pipe[0])
    except SystemExit as leaving:
        (folder / f"handled{rank}").write_text(str(lmngr.torch.handled()))
        sys.stderr.flush()
        os._exit(leaving.code)


def run(name, replaces):
    """Returns the outcome, how many calls lmngr handled, and what the ranks printed."""
    with tempfile.TemporaryDirectory() as text:
        folder = pathlib.Path(text)
        for part in ("barrier", "test_dir", "init_dir"):
            (folder / part).mkdir()
        codes = {join(pid) for pid in [fork(run_rank, name, rank, folder, replaces) for rank in range(RANKS)]}
        skips = {skip.exit_code for skip in TEST_SKIPS.values()}
        outcome = "passed" if codes == {0} else "needs more" if codes <= skips | {0} else "failed"
        return (outcome, sum(int(path.read_text()) for path in folder.glob("handled*")),
                "".join(path.read_text() for path in sorted(folder.glob("log*"))))


def judge(name):
    outcome, handled, log = run(name, replaces=True)
    if outcome == "failed" and run(name, replaces=False)[0] != "passed":
        outcome = "fails on Gloo too"
    return outcome, handled, log


class PyTorchsOwn(unittest.TestCase):
    def test_all_that_passes_on_gloo(self):
        suite = make_suite()
        names = [name for name in unittest.defaultTestLoader.getTestCaseNames(suite)
                 if getattr(getattr(suite, name), "_skipped_reason", None) is None]
        with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
            results = dict(zip(names, pool.map(judge, names)))
        # Some of the tests allow a rank only a second or two, which the others beside them may have taken.
        for name in [name for name, result in results.items() if result[0] == "failed"]:
            print(f"{name} failed, and runs again alone:\n{results[name][2]}")
            results[name] = judge(name)
        by_outcome = {}
        for name, (outcome, _, _) in results.items():
            by_outcome.setdefault(outcome, []).append(name)
        print({outcome: len(names) if len(names) > 9 else names for outcome, names in by_outcome.items()})
        assert "failed" not in by_outcome, "\n".join(f"{name}:\n{results[name][2]}" for name in by_outcome["failed"])
        handled = [results[name][1] for name in by_outcome["passed"]]
        assert len(handled) >= 90 and sum(count > 0 for count in handled) >= 60, handled

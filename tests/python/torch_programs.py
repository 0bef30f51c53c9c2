"""Whole programs under the real launchers. PyTorch's store listens on every interface, so the network is private."""
import os
import pathlib
import re
import subprocess
import sys
import unittest

from ranks import TIME_LIMIT, on_private_network

SOURCE = pathlib.Path(__file__).parents[2]
ENV = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def python(*words):
    result = subprocess.run([sys.executable, *words], text=True, capture_output=True, timeout=TIME_LIMIT, env=ENV)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def torchrun(script, *words):
    return python("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", "2",
                  SOURCE / script, *words)


class Programs(unittest.TestCase):
    def test_the_training_example_learns(self):
        def check(hosts):
            losses = re.findall(r"loss ([0-9.]+)", torchrun("examples/torch/train.py", "--steps", "11"))
            assert float(losses[-1]) < float(losses[0]), losses

        on_private_network(check)

    def test_the_inference_example_generates_what_it_does_under_gloo(self):
        def check(hosts):
            ours, gloos = (re.search("tokens: .+", torchrun("examples/torch/generate.py", "--tokens", "6", "--layers",
                                                            "2", "--backend", name))[0] for name in ("lmngr", "gloo"))
            assert ours == gloos

        on_private_network(check)

    def test_the_benchmark_runs(self):
        def check(hosts):
            assert len(re.findall(r"[0-9.]+x$", torchrun("bench/torch/compare.py", "--seconds", "0"), re.M)) == 9

        on_private_network(check)

    def test_spawned_ranks_exit_cleanly_with_work_in_flight(self):
        def check(hosts):
            assert python(SOURCE / "tests/python/spawned.py").count("sum 3") == 2

        on_private_network(check)

"""Runs whole programs. PyTorch's store listens on every interface, so each runs on a private network."""
import os
import pathlib
import re
import subprocess
import sys
import tempfile

from ranks import TIME_LIMIT, on_private_network

SOURCE = pathlib.Path(__file__).parents[2]


def python(*words, status=0, **variables):
    """Returns all that the program printed."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", **variables}

    def run(hosts):
        result = subprocess.run([sys.executable, *words], stdout=log, stderr=log, timeout=TIME_LIMIT - 10,
                                env={name: value for name, value in env.items() if value is not None})
        log.seek(0)
        assert result.returncode == status, f"{log.read()}\nended with {result.returncode}"

    with tempfile.TemporaryFile("w+") as log:
        on_private_network(run)
        log.seek(0)
        return log.read()


def torchrun(script, *words, ranks=2, **variables):
    return python("-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", str(ranks),
                  SOURCE / script, *words, **variables)


def handled_counts(output):
    """One for each report."""
    return [int(count) for count in re.findall(r"^lmngr: handled (\d+), forwarded 0$", output, re.M)]

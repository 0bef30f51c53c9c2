"""Checks an installed wheel, with nothing but the standard library beside it."""
import array
import importlib.metadata
import os

import lmngr
from ranks import run_teams


def add_up(team):
    values = array.array("d", [team.rank + 1] * 100_000)
    team.allreduce(values)
    assert set(values) == {3} and team.info()["transports"] == os.environ["LMNGR_TRANSPORTS"]


def transfer(team):
    agent = lmngr.Agent()
    region = agent.alloc(1 << 16, writable=True)
    memoryview(region)[:4] = b"from" if team.rank == 0 else b"none"
    for name in ("address", "descriptor"):
        (team.folder / f"{name}{team.rank}").write_bytes(getattr(agent if name == "address" else region, name))
    team.barrier()
    if team.rank == 0:
        peer = agent.connect((team.folder / "address1").read_bytes(), timeout=60)
        remote, offsets = peer.open((team.folder / "descriptor1").read_bytes()), array.array("q", [0])
        assert peer.put(region, offsets, remote, offsets, 4).wait(timeout=60)
    team.barrier()
    assert memoryview(region)[:4] == b"from"


for transport in ("shm", "tcp"):
    os.environ["LMNGR_TRANSPORTS"] = transport
    run_teams(2, add_up)
    run_teams(2, transfer)

assert lmngr.__version__ == importlib.metadata.version("lmngr")
files = {str(file) for file in importlib.metadata.files("lmngr")}
assert {"lmngr/py.typed", "lmngr/_native.pyi"} <= files
assert all(file.startswith(("lmngr/", "lmngr-", "lmngr.libs/", "_lmngr_torch/")) for file in files), files

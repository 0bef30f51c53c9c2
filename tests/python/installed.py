"""Checks an installed wheel, with nothing but the standard library beside it."""
import array
import importlib.metadata
import subprocess
import sys

import lmngr
from ranks import run_teams


def add_up(team):
    values = array.array("d", [team.rank + 1])
    team.allreduce(values)
    assert values[0] == 3


run_teams(2, add_up)
assert lmngr.__file__.startswith(sys.prefix)
assert lmngr.__version__ == importlib.metadata.version("lmngr")
files = {str(file) for file in importlib.metadata.files("lmngr")}
assert {"lmngr/py.typed", "lmngr/_native.pyi"} <= files
assert all(file.startswith(("lmngr/", "lmngr-")) for file in files), files

needed = subprocess.check_output(["objdump", "-p", lmngr._native.__file__], text=True)
for library in ("libmpi", "libtorch", "libc10", "liblmngr", "liblmcoll"):
    assert library not in needed, library
exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", lmngr._native.__file__], text=True)
assert exported.split() == ["PyInit__native"], exported

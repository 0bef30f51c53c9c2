"""Building the backend. The compiler here is a script that copies the real build, which takes too long to repeat."""
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest

import lmngr.torch
from lmngr.torch import build
from ranks import fork, join, raises, wait_until

COMPILER = """#!/bin/sh
echo started >>"$FOLDER/starts"
while [ "$1" != -o ]; do shift; done
head -c 1000 "$BUILT" >"$2"
until [ -e "$FOLDER/go" ] || [ ! -e "$FOLDER" ]; do sleep 0.01; done
cp "$BUILT" "$2"
"""


class Building(unittest.TestCase):
    def setUp(self):
        self.built = build._find()
        self.folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory(suffix=" with a blank")))
        compiler = self.folder / "c++"
        compiler.write_text(COMPILER)
        compiler.chmod(0o755)
        self.variables = {"CXX": f"'{compiler}'", "FOLDER": str(self.folder), "BUILT": str(self.built),
                          "XDG_CACHE_HOME": str(self.folder / "cache"), "TMPDIR": str(self.folder)}

    def start(self, check=None, **variables):
        def find():
            os.environ.update(self.variables, **variables)
            tempfile.tempdir = None
            if check:
                return check()
            assert build._find().read_bytes() == self.built.read_bytes()

        return fork(find)

    def refuses(self, pattern, **variables):
        def check():
            with raises(ImportError, pattern):
                build.load()

        assert join(self.start(check, **variables)) == 0

    def starts(self):
        return (self.folder / "starts").read_text().count("started") if (self.folder / "starts").exists() else 0

    def test_ranks_that_start_together_compile_once(self):
        ranks = [self.start() for _ in range(4)]
        wait_until(self.starts)
        (self.folder / "go").touch()
        assert [join(rank) for rank in ranks] == [0] * 4 and self.starts() == 1

    def test_an_interrupted_build_leaves_nothing_in_the_way(self):
        first = self.start()
        wait_until(lambda: list(self.folder.glob("cache/lmngr/*/*.so")))
        os.kill(first, signal.SIGKILL)
        join(first)
        second = self.start()
        wait_until(lambda: self.starts() == 2)
        (self.folder / "go").touch()
        assert join(second) == 0
        assert sorted(path.suffix for path in self.folder.glob("cache/lmngr/*")) == [".lock", ".so"]

    def test_a_home_that_cannot_be_written_gives_way_to_a_private_folder(self):
        (self.folder / "go").touch()
        assert join(self.start(XDG_CACHE_HOME="/proc/nowhere")) == 0
        assert (private := self.folder / f"lmngr-{os.geteuid()}").joinpath(self.built.name).exists()
        private.chmod(0o777)
        self.refuses("Other users can write.*XDG_CACHE_HOME", XDG_CACHE_HOME="/proc/nowhere")

    def test_a_failure_says_what_to_install(self):
        self.refuses(r"Install g\+\+.*python -m lmngr.torch", CXX="no-such-compiler")
        self.refuses("Install a newer C.. compiler", CXX="false")

        def check():
            build.RELEASE = (2, 6)
            with raises(ImportError, "2.7 or later.*pip install --upgrade torch"):
                build.load()

        assert join(self.start(check)) == 0

    def test_a_backend_that_was_built_ahead_needs_no_compiler_and_can_be_moved(self):
        site = pathlib.Path(lmngr.__file__).parents[1]
        shutil.copytree(site, self.folder / "first")

        def python(place, *words, **variables):
            subprocess.run([sys.executable, *words], check=True, cwd=self.folder, stdout=subprocess.DEVNULL,
                           env={**os.environ, "PYTHONPATH": str(self.folder / place), **variables})

        python("first", "-m", "lmngr.torch")
        (self.folder / "first").rename(self.folder / "moved")
        python("moved", "-c", "import lmngr.torch; assert lmngr.torch.handled() == 0", CXX="false",
               XDG_CACHE_HOME="/proc/nowhere", TMPDIR=str(self.folder))

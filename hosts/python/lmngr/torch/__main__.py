"""python -m lmngr.torch [FOLDER]: builds the backend ahead, for an image or a wheel."""
import argparse
import pathlib

from . import build

parser = argparse.ArgumentParser(prog="python -m lmngr.torch", description="Builds the backend for this PyTorch, and "
                                 "keeps it where it needs no compiler and no cache.")
parser.add_argument("folder", nargs="?", type=pathlib.Path, default=build.PREBUILT,
                    help="where to put it (default: in the package, %(default)s)")
try:
    print(build.keep(parser.parse_args().folder))
except OSError as error:
    parser.exit(1, f"{parser.prog}: {error}; run it as the package's owner, or name another folder\n")

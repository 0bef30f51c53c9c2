"""Finding MPIs, and running jobs of two ranks on this machine."""
import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator, NoReturn, Optional, Sequence

ROOT = Path(__file__).resolve().parents[2]
LIMIT_S = 600
ENVIRONMENT = {
    "OMPI_CC": "cc", "MPICH_CC": "cc",  # conda-forge's wrappers name a compiler that they do not bring
    "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "UCX_TLS": "sm,self", "OMP_NUM_THREADS": "1",
    "I_MPI_FABRICS": "shm", "I_MPI_PIN_DOMAIN": "core", "I_MPI_HYDRA_BOOTSTRAP": "fork", "I_MPI_HYDRA_IFACE": "lo",
    **os.environ,
}


def fail(message: str) -> NoReturn:
    sys.exit(f"{Path(sys.argv[0]).name}: {message}")


def run(command: Sequence[object], with_errors: bool = False) -> str:
    """What the command printed. If it fails, so does this program."""
    words = [str(word) for word in command]
    try:
        with subprocess.Popen(words, env=ENVIRONMENT, text=True, errors="replace", stdin=subprocess.DEVNULL,
                              stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                output, errors = process.communicate(timeout=LIMIT_S)
            except subprocess.TimeoutExpired:
                process.terminate()  # unlike a kill, this lets a launcher end its ranks
                fail(f"`{shlex.join(words)}` still ran after {LIMIT_S} s")
    except OSError as error:
        fail(f"cannot run {words[0]}: {error.strerror}")
    if process.returncode != 0:
        fail(f"`{shlex.join(words)}` exited with {process.returncode}:\n{output}{errors}")
    return output + errors if with_errors else output


def require_lmngr(command: Sequence[object]) -> str:
    """Runs a job once with the report on, lest the host be compared with itself. Gives the report's totals."""
    totals = re.search(r"lmngr: (handled (\d+), forwarded \d+)", run(["env", "LMNGR_REPORT=1", *command], True))
    if not totals or int(totals[2]) == 0:
        fail(f"lmngr handled no call of `{shlex.join(map(str, command))}`; LMNGR_REPORT=1 says why")
    return totals[1]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def add_build_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--build", type=Path, default=ROOT / "build", metavar="FOLDER",
                        help="lmngr's build folder or installation (default: build)")
    parser.add_argument("--component", action="store_true", help="load lmngr as Open MPI's component, not by preload")


def runner(folder: Path, component: bool) -> list[str]:
    """The words that put a program under lmngr."""
    program = folder.resolve() / "bin/lmngr-run"
    if not program.exists():
        fail(f"there is no {program}; run ./dev build, or name lmngr's folder with --build")
    return [str(program), *(["--component"] if component else [])]


@dataclass(frozen=True)
class Mpi:
    name: str
    compiler: Optional[Path]  # Intel's runtime has none, and runs programs that were compiled for MPICH
    launcher: tuple[str, ...]
    has_ucc: bool

    @property
    def is_open_mpi(self) -> bool:
        return self.name.startswith("openmpi")

    @property
    def libraries(self) -> Path:
        return Path(self.launcher[0]).parents[1] / "lib"


def describe(compiler: Path) -> Optional[Mpi]:
    """The MPI of an mpicc, such as Debian's mpicc.mpich, if its mpirun is beside it."""
    launcher = compiler.with_name(compiler.name.replace("mpicc", "mpirun"))
    if compiler.with_name("impi_info").exists():
        return Mpi("intel", None, (str(compiler.with_name("mpiexec.hydra")), "-np", "2"), False)
    if not (os.access(compiler, os.X_OK) and os.access(launcher, os.X_OK)):
        return None
    banner = run([launcher, "--version"])
    version = re.search(r"\d+(\.\d+)+", banner)
    family = "openmpi" if re.search("Open ?(MPI|RTE)", banner) else "mpich" if "HYDRA" in banner else "mpi"
    flags = {"openmpi": "--bind-to core --mca pml ob1 --mca btl self,vader", "mpich": "-bind-to core"}.get(family, "")
    info = compiler.with_name("ompi_info")
    has_ucc = family == "openmpi" and info.exists() and "mca:coll:ucc:" in run([info, "--parsable"])
    return Mpi(f"{family}-{version[0]}" if version else family, compiler, (str(launcher), "-np", "2", *flags.split()),
               has_ucc)


def compilers_on_path() -> Iterator[Path]:
    for name in ("mpicc.openmpi", "mpicc.mpich", "mpicc"):
        if found := shutil.which(name):
            yield Path(found)


def find_mpis(prefixes: Sequence[Path]) -> list[Mpi]:
    """Those on PATH, and then those under the prefixes. Each is listed once, under a name of its own."""
    candidates = [mpi for compiler in compilers_on_path() if (mpi := describe(compiler))]
    for prefix in prefixes:
        folder = prefix.resolve() if prefix.name == "bin" else prefix.resolve() / "bin"
        candidates.append(describe(folder / "mpicc") or fail(f"{folder} lacks mpicc or mpirun; check --mpi"))
    by_launcher: dict[Path, Mpi] = {}
    for mpi in candidates:
        twins = sum(known.name.split("#")[0] == mpi.name for known in by_launcher.values())
        by_launcher.setdefault(Path(mpi.launcher[0]).resolve(),
                               replace(mpi, name=f"{mpi.name}#{twins + 1}") if twins else mpi)
    return list(by_launcher.values()) or fail("no MPI is on PATH; install one, or name its folder with --mpi")


def processor() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else os.uname().machine}, {len(os.sched_getaffinity(0))} CPUs"

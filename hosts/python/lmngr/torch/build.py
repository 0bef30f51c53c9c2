"""Compiles the backend's C++ once for each PyTorch, and loads it."""
from __future__ import annotations

import ctypes
import errno
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

OLDEST = (2, 7)
HERE = Path(__file__).parent
SOURCE, PREBUILT = HERE / "source", HERE / "prebuilt"
RUNTIME = HERE.parent / "lib" / "liblmtorch.so"
TORCH = Path(torch.__file__).parent
RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])

_AHEAD = "build it ahead, on a machine that has the same PyTorch, with: python -m lmngr.torch"


@functools.cache
def _file_name() -> str:
    """Changes with all that the build depends on, but not with where anything is installed."""
    digest = hashlib.sha256()
    for path in sorted([*SOURCE.glob("**/*.h"), *SOURCE.glob("*.cpp"), Path(__file__)]):
        digest.update(path.read_bytes())
    # Two distributors' builds of one release differ.
    digest.update(repr([torch.version.git_version, (TORCH / "lib" / "libtorch_cpu.so").stat().st_size,
                        sysconfig.get_config_var("SOABI")]).encode())
    return f"backend-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def _command(output: Path) -> list[str]:
    compiler = shlex.split(os.environ.get("CXX", "")) or [next(filter(shutil.which, ["c++", "g++", "clang++"]), "c++")]
    if not shutil.which(compiler[0]):
        raise ImportError(f"lmngr compiles its PyTorch backend once, and finds no C++ compiler ({compiler[0]}). "
                          f"Install g++ (gcc-c++ on Fedora or RHEL), name another in CXX, or {_AHEAD}")
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise ImportError(f"lmngr compiles its PyTorch backend once, and finds no Python.h in {python}. Install "
                          f"python3-dev (python3-devel on Fedora or RHEL), or {_AHEAD}")
    # conda keeps the headers beside the libraries, to which the package has only links.
    roots = dict.fromkeys([TORCH, (TORCH / "lib" / "libtorch_cpu.so").resolve().parents[1]])
    folders = [root / "include" / part for root in roots for part in ("", "torch/csrc/api/include")]
    # The files are one unit, since reading PyTorch's headers takes most of the time.
    return [*compiler, f"-std=c++{17 if RELEASE < (2, 10) else 20}", "-O1", "-DNDEBUG", "-w", "-fPIC", "-shared", "-s",
            "-fvisibility=hidden", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            f"-I{SOURCE}", *(f"-I{folder}" for folder in [*folders, python]),
            "-include", str(SOURCE / "collectives.cpp"), str(SOURCE / "operators.cpp"), "-o", str(output),
            str(RUNTIME), f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]


def _partial_prefix(library: Path) -> str:
    """It names the host, since a lock on a shared file system may hold only within one."""
    return f"{library.name}.{platform.node()}.part"


def _compile(library: Path) -> None:
    """The library appears whole or not at all. A compiler that outlives this process writes only to its own folder."""
    with tempfile.TemporaryDirectory(prefix=_partial_prefix(library), dir=library.parent) as folder:
        command = _command(output := Path(folder, library.name))
        print(f"lmngr: compiling the backend for PyTorch {torch.__version__}, once; it takes about a minute",
              file=sys.stderr, flush=True)
        result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                                text=True, errors="replace", env={**os.environ, "TMPDIR": folder})
        if result.returncode != 0:
            raise ImportError(f"lmngr cannot compile its backend for PyTorch {torch.__version__}. Install a newer C++ "
                              "compiler and name it in CXX, or a newer lmngr if PyTorch has changed. The command was:\n"
                              f"{shlex.join(command)}\n{result.stdout[:4000]}")
        with output.open("rb") as file:
            os.fsync(file.fileno())
        output.replace(library)


def _build_once(library: Path) -> None:
    """One process compiles, and the others wait. The lock ends with its holder, however that ends."""
    with open(library.with_suffix(".lock"), "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:
            pass  # Without locks, as on some network file systems, each process compiles for itself.
        else:
            for leftover in library.parent.glob(f"{_partial_prefix(library)}*"):
                shutil.rmtree(leftover, ignore_errors=True)
        if not library.exists():
            _compile(library)


def _caches() -> Iterator[Path]:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(home):
        yield Path(home, "lmngr")
    # Code is loaded from here, so no other user may be able to write to it.
    folder = Path(tempfile.gettempdir(), f"lmngr-{os.geteuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.geteuid() or facts.st_mode & 0o022:
        raise PermissionError(errno.EPERM, "Other users can write to it", str(folder))
    yield folder


def _find() -> Path:
    if (PREBUILT / _file_name()).exists():
        return PREBUILT / _file_name()
    # Machines that share a home may run different systems.
    name = f"{Path(_file_name()).stem}-{''.join(platform.libc_ver())}.so"
    failures = []
    try:
        for folder in _caches():
            try:
                if not (library := folder / name).exists():
                    folder.mkdir(parents=True, exist_ok=True)
                    _build_once(library)
                return library
            except OSError as error:
                failures.append(str(error))
    except OSError as error:
        failures.append(str(error))
    raise ImportError(f"lmngr has nowhere to compile its PyTorch backend ({'; '.join(failures)}). Set XDG_CACHE_HOME "
                      f"to a folder that you can write to, or {_AHEAD}")


def load() -> None:
    if RELEASE < OLDEST or not torch.distributed.is_available():
        raise ImportError(f"lmngr.torch needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later with torch.distributed, and "
                          f"this is {torch.__version__}; upgrade it with: pip install --upgrade torch")
    library = _find()
    # The backend names no folder, so that it can be moved. All that it needs is loaded before it.
    ctypes.CDLL(str(RUNTIME))
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise ImportError(f"lmngr cannot load its PyTorch backend: {error}. Delete {library} to have it compiled "
                          "again, with a compiler (CXX) that is no newer than Python's C++ library") from None


def keep(folder: Path) -> Path:
    """Copies the backend into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    library, partial = folder / _file_name(), folder / f"{_file_name()}.{os.getpid()}"
    shutil.copy(_find(), partial)
    partial.chmod(0o755)
    return partial.replace(library)

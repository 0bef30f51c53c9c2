"""Runs a function on forked ranks, which spares each of them the time that importing PyTorch takes."""
import contextlib
import ctypes
import faulthandler
import itertools
import os
import pathlib
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback

import lmngr

TIME_LIMIT = 240
CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000

os.environ.update(GLOO_SOCKET_IFNAME="lo", LMNGR_TCP_INTERFACES="lo", LMNGR_ALLOW_PTRACE="1")


@contextlib.contextmanager
def raises(kind, pattern=""):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{error!r} does not match {pattern!r}"
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def wait_until(condition):
    """Spends no time inside lmngr. The rank's time limit ends it."""
    while not condition():
        time.sleep(0.005)


def fork(function, *args):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(TIME_LIMIT)
        function(*args)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def join(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_ranks(size, function, killed=()):
    """Calls function(rank, folder) in each rank. Those in `killed` are to kill themselves."""
    with tempfile.TemporaryDirectory() as folder:
        running = {fork(function, rank, pathlib.Path(folder)): rank for rank in range(size)}
        failures = []
        while running:
            pid, status = os.wait()
            rank, code = running.pop(pid), os.waitstatus_to_exitcode(status)
            if code != (-signal.SIGKILL if rank in killed else 0):
                failures.append(f"rank {rank} of {size} ended with {code}")
                for other in running:
                    os.kill(other, signal.SIGTERM)
        assert not failures, failures[0]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def file_allgather(folder, rank, size):
    rounds = itertools.count()

    def allgather(record):
        number = next(rounds)
        paths = [folder / f"{size}-{number}-{peer}" for peer in range(size)]
        paths[rank].with_suffix(".new").write_bytes(record)
        paths[rank].with_suffix(".new").rename(paths[rank])
        wait_until(lambda: all(path.exists() for path in paths))
        return [path.read_bytes() for path in paths]

    return allgather


def run_teams(size, function, killed=(), **options):
    """Calls function(team), where team.folder is shared by the ranks."""
    def main(rank, folder):
        with lmngr.Team(rank, size, file_allgather(folder, rank, size), **options) as team:
            team.folder = folder
            function(team)

    run_ranks(size, main, killed)


def _system_call(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _ip(*words):
    return subprocess.check_output(["ip", *words], env={"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"})


def _new_host():
    _system_call("unshare", CLONE_NEWNET)
    _ip("link", "set", "lo", "up")
    return os.open("/proc/self/ns/net", os.O_RDONLY)


def enter_host(host):
    _system_call("setns", host, CLONE_NEWNET)


def on_private_network(function):
    """Calls function(hosts) in a child, with two network namespaces that a cable named "wire" joins."""
    def main():
        if (user := os.getuid()) != 0:
            _system_call("unshare", CLONE_NEWUSER)
            pathlib.Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        hosts = [_new_host(), _new_host()]
        first = f"/proc/{os.getpid()}/fd/{hosts[0]}"
        _ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", first)
        for number, host in enumerate(hosts, 1):
            enter_host(host)
            _ip("address", "add", f"192.0.2.{number}/24", "dev", "wire")
            _ip("link", "set", "wire", "up")
        for host in hosts:
            enter_host(host)
            wait_until(lambda: b"state UP" in _ip("link", "show", "wire"))
        function(hosts)

    assert join(fork(main)) == 0

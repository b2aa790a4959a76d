"""Every test runs in a child process with capped time and memory, in which the library must print nothing."""

import os
import resource
import signal
import tempfile
import traceback

import pytest
from exports import ABIS
from host import MIB, Host, cap_memory

CPU_SECONDS = 60
WALL_SECONDS = 300
MEMORY = 1024 * MIB


@pytest.fixture(params=ABIS)
def host(request):
    """Stands for the ABI until the child, which alone opens the library, makes a Host of it."""
    return ABIS[request.param]


def run_capped(test, arguments):
    os.environ["RUST_BACKTRACE"] = "0"
    signal.alarm(WALL_SECONDS)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    cap_memory(MEMORY)
    host = Host(arguments["host"])
    test(**arguments | {"host": host})
    assert host.take_errors() == []
    # Whatever went before, a valid call works.
    assert len(host.generate(host.context(host.model()), 1)) == 1


def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in test.__code__.co_varnames[: test.__code__.co_argcount]}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as output:
        child = os.fork()
        if child == 0:
            try:
                os.chdir(folder)
                for stream in [1, 2]:
                    os.dup2(output.fileno(), stream)
                run_capped(test, arguments)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
                raise
            finally:
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        printed = output.read()
    if status or printed:
        pytest.fail(f"the child ended with status {status}\n{printed[-4000:]}", pytrace=False)
    return True

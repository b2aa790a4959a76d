"""Hearth's command and libraries, and the way to make llama-cpp-python use them."""

import importlib.util
import os
import signal
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

PREFIX = Path(__file__).parent
COMMAND = PREFIX / "bin" / "hearth"


def swap() -> bool:
    """Makes a later `import llama_cpp` load Hearth.

    If Hearth cannot serve that release, it warns, leaves the binding on its own library and returns False.
    """
    try:
        os.environ["LLAMA_CPP_LIB_PATH"] = _folder_for_binding()
    except LookupError as cause:
        warnings.warn(f"llama-cpp-python is not on Hearth: {cause}", stacklevel=2)
        return False
    return True


# Once it has succeeded, a notebook may run the same cell again.
@cache
def _folder_for_binding() -> str:
    if "llama_cpp" in sys.modules:
        raise LookupError("swap() has to come before `import llama_cpp`")
    binding = importlib.util.find_spec("llama_cpp")
    if binding is None or binding.origin is None:
        raise LookupError("it is not installed")
    own = Path(binding.origin).parent / "lib" / "libllama.so"
    if not own.exists():
        raise LookupError(
            f"it has no library to tell its version from; for 1.0, set LLAMA_CPP_LIB_PATH={PREFIX / 'lib'}"
        )
    answer = subprocess.run([COMMAND, "library", own], capture_output=True, check=False)
    if answer.returncode != 0:
        raise LookupError(os.fsdecode(answer.stderr).removeprefix("hearth: ").strip())
    return os.fsdecode(answer.stdout).removesuffix("\n")


def main() -> None:
    """Becomes the `hearth` command."""
    # Python ignores these, and the program that `hearth exec` starts would inherit that.
    for number in [signal.SIGPIPE, signal.SIGXFSZ]:
        signal.signal(number, signal.SIG_DFL)
    os.execv(COMMAND, ["hearth", *sys.argv[1:]])

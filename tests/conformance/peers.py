"""Where the peers and models that we are compared with live, outside the checkout."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STAGE = ROOT / "target" / "stage"
CACHE = Path(
    os.environ.get("HEARTH_TEST_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hearth"
)
MODELS = CACHE / "models"
UPSTREAM_SOURCE = CACHE / "llama_cpp_python-0.3.38" / "vendor" / "llama.cpp"
UPSTREAM_BIN = CACHE / "upstream-build" / "bin"

"""Fixtures that several conformance tests share. `make conformance` builds the stage first."""

import derived
import peers
import pytest
from libraries import ABIS


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make conformance-quick`")


@pytest.fixture(scope="session", autouse=True)
def upstream():
    return peers.upstream_bin()


@pytest.fixture(scope="session")
def model():
    return peers.smollm2()


@pytest.fixture(scope="session", params=ABIS)
def abi(request):
    return request.param


@pytest.fixture(scope="session")
def lora(tmp_path_factory):
    return derived.write_lora(tmp_path_factory.mktemp("lora") / "lora.gguf")

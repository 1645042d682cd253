import functools
import os
import signal

import pytest

import castiron
from tests.machine import RUNNABLE

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["CASTIRON_VERIFY"] = "1"


@pytest.fixture(scope="session", params=RUNNABLE)
def target(request):
    """Each target that this CPU can run."""
    return request.param


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Gives the file of one of the architectures in models/, with a variant for each target that this CPU can run."""

    @functools.cache
    def compile_once(architecture):
        path = tmp_path_factory.mktemp("compiled") / "model.iron"
        castiron.compile(architecture.build().model(), path, target=RUNNABLE)
        return path

    return compile_once


@pytest.fixture
def _interruptible():
    """A shell starts its background jobs with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """A load notes there which files it has checked."""
    os.environ["CASTIRON_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_forced_target(monkeypatch):
    monkeypatch.delenv("CASTIRON_TARGET", raising=False)
    monkeypatch.delenv("CASTIRON_PRECISION", raising=False)

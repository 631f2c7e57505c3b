"""The suite's options and fixtures. TensorFlow is imported only once a test module needs it."""

import functools
import gc
import importlib.util
import os
import zlib
from pathlib import Path

import hypothesis
import pytest

import tfgrad2

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")

MODES = ("eager", "tape_in_function", "tape_over_function", "graph")
#: The tests of the command line. `nox -s cli` runs them where TensorFlow is not installed.
WITHOUT_TENSORFLOW = {Path(__file__).parent / folder for folder in ("migrate", "matrix")}


def pytest_addoption(parser):
    parser.addoption(
        "--no-eager",
        action="store_true",
        help="run only the graph mode, in a process that never enables eager execution, as TF1 programs do",
    )
    parser.addoption(
        "--share",
        default="1/1",
        metavar="K/N",
        help="run the K-th of N shares of the tests, which together hold each test once",
    )
    parser.addoption("--soak", action="store_true", help="run the load tests at full length")


def pytest_collectstart(collector):
    path = collector.path
    if path.name.startswith("test_") and WITHOUT_TENSORFLOW.isdisjoint(path.parents):
        set_up_tensorflow(eager=not collector.config.getoption("--no-eager"))


@functools.lru_cache(maxsize=None)
def set_up_tensorflow(eager):
    """Runs once, before the first op."""
    if importlib.util.find_spec("tensorflow") is None:
        return  # The test module's own import reports it.
    import tensorflow as tf

    if eager:
        tf.compat.v1.enable_eager_execution()
        # Two logical CPUs, for tf.distribute.
        devices = tf.config.experimental
        cpu = devices.list_physical_devices("CPU")[0]
        devices.set_virtual_device_configuration(cpu, [devices.VirtualDeviceConfiguration()] * 2)
    else:
        tf.compat.v1.disable_v2_behavior()


def pytest_collection_modifyitems(config, items):
    if config.getoption("--no-eager"):
        items[:] = [i for i in items if hasattr(i, "callspec") and i.callspec.params.get("mode") == "graph"]
    share, shares = map(int, config.getoption("--share").split("/"))
    # By a checksum, since turns of five would give each share one of the five modes.
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % shares == share - 1]


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Otherwise each full collection walks all of TensorFlow, and every graph that it has kept since."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def load(request):
    """Scales the length of a load test: the full length under `--soak`, else a fiftieth."""
    return lambda full: full if request.config.getoption("--soak") else max(full // 50, 10)


@pytest.fixture(params=MODES)
def mode(request):
    assert tfgrad2.testing.MODES == MODES  # Reading it above would import TensorFlow.
    return request.param

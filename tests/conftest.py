import gc
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import hypothesis
import tensorflow as tf

from tfgrad2.testing import MODES

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--no-eager",
        action="store_true",
        help="run only the graph mode, in a process that never enables eager execution, as TF1 programs do",
    )
    parser.addoption("--soak", action="store_true", help="run the load tests at full length")


def pytest_configure(config):
    if config.getoption("--no-eager"):
        tf.compat.v1.disable_v2_behavior()
        return
    tf.compat.v1.enable_eager_execution()
    # Two logical CPUs, for tf.distribute. This is only possible before the first op runs.
    devices = tf.config.experimental
    cpu = devices.list_physical_devices("CPU")[0]
    devices.set_virtual_device_configuration(cpu, [devices.VirtualDeviceConfiguration()] * 2)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--no-eager"):
        items[:] = [i for i in items if hasattr(i, "callspec") and i.callspec.params.get("mode") == "graph"]


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Otherwise each full collection walks all of TensorFlow.


@pytest.fixture
def load(request):
    """Scales the length of a load test: the full length under `--soak`, else a fiftieth."""
    return lambda full: full if request.config.getoption("--soak") else max(full // 50, 10)


@pytest.fixture(params=MODES)
def mode(request):
    return request.param

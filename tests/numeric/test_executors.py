import builtins
import concurrent.futures as futures
import multiprocessing
import os
import pickle
import sys
import threading
import traceback

import loky
import numpy as np
import pytest

from tests.numeric.boxes import mix
from tests.numeric.direct import backward
from tests.support import assert_close, raises
from tfgrad2 import ContractError, finite_difference, spsa, with_gradient
from tfgrad2.testing import run

pytestmark = pytest.mark.once

X = np.random.RandomState(0).normal(size=37)


@pytest.fixture(scope="module")
def threads():
    with futures.ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture(scope="module")
def processes():
    with loky.ProcessPoolExecutor(2) as pool:
        yield pool


@pytest.fixture(scope="module")
def dask():
    pytest.importorskip("distributed", reason="only the newest row installs Dask")
    import dask
    import distributed

    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        with distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
        ) as cluster, distributed.Client(cluster) as client:
            yield client.get_executor()


@pytest.fixture(params=["threads", "processes", "dask"])
def executor(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    "make, fwd, x",
    [
        (finite_difference, mix, X),
        (
            lambda **k: finite_difference(method="forward", **k),
            lambda x: np.float32(x.sum(0)),
            X[:36].reshape(9, 4).T,
        ),
        (lambda **k: finite_difference(vectorized=True, **k), mix, np.linspace(0, 1, 600)),
        (lambda **k: finite_difference(elementwise=True, **k), lambda z: z * z, X + 1j),
        (finite_difference, np.log, np.float32([1e-4, 0.02, *np.abs(X)])),
        (lambda **k: finite_difference(method="complex", **k), mix, X),
        (lambda **k: spsa(samples=11, seed=0, **k), mix, X),
    ],
    ids=["central", "forward", "vectorized", "elementwise", "refined", "complex", "spsa"],
)
def test_results_equal_the_serial_ones_bit_for_bit(executor, make, fwd, x):
    (serial,), (parallel,) = backward(make(), fwd, x), backward(make(executor=executor), fwd, x)
    assert serial.any()
    assert parallel.tobytes() == serial.tobytes()


def test_a_decorated_function_runs_with_its_keywords_and_without_tensorflow(executor):
    home = os.getpid()

    @with_gradient(grad=finite_difference(executor=executor))
    def power(x, n=2):
        assert os.getpid() == home or "tensorflow" not in sys.modules
        return x**n

    assert_close(run(lambda x: power(x, n=3), X, mode="tape_in_function")[1][0], 3 * X**2)


def test_a_method_travels_though_its_object_holds_the_op():
    class Model:
        def __init__(self, executor):
            self.gain = 3.0
            self.op = with_gradient(self.simulate, finite_difference(executor=executor))

        def simulate(self, x):
            return self.gain * x

    with loky.ProcessPoolExecutor(1) as pool:
        assert_close(run(Model(pool).op, X, mode="eager")[1][0], np.full(X.shape, 3.0))


def test_a_workers_exception_arrives_and_the_pool_still_works(executor):
    def fwd(x):
        if x[-1] > X[-1]:
            raise OverflowError("the solver diverged")
        return x

    with pytest.raises(OverflowError, match="the solver diverged"):
        backward(finite_difference(executor=executor), fwd, X)
    with raises(ContractError, "inputs[0][1]"):
        backward(
            finite_difference(executor=executor), lambda x: np.where(x < 0, np.inf, x), np.array([1.0, 0.0])
        )
    assert_close(backward(finite_difference(executor=executor), np.sin, X)[0], np.cos(X))


def awkward_exceptions():
    class Diverged(Exception):
        def __init__(self, step, residual):
            super().__init__(f"diverged at step {step}, residual {residual}")
            self.step = step

    class Holding(Exception):
        def __init__(self):
            super().__init__("diverged at step 3")
            self.step, self.lock = 3, threading.Lock()

    class Opaque(KeyError):
        def __str__(self):
            return f"diverged at step {len(self.args[0])}, {self.args[0][0].locked()}"

    return {
        "arguments": (lambda: Diverged(3, 0.5), Diverged),
        "attribute": (Holding, Holding),
        "message": (lambda: Opaque([threading.Lock()] * 3), KeyError),
    }


@pytest.mark.parametrize("kind", ["arguments", "attribute", "message"])
def test_an_exception_that_does_not_pickle_arrives_too(executor, kind):
    make, expected = awkward_exceptions()[kind]

    def fwd(x):
        if x[0] != 1:
            raise make()
        return x

    with pytest.raises(expected, match="diverged at step 3") as caught:
        backward(finite_difference(executor=executor), fwd, np.ones(2))
    assert kind == "message" or caught.value.step == 3
    assert ", in fwd" in "".join(traceback.format_exception(caught.type, caught.value, caught.tb))
    assert executor.submit(abs, -1).result() == 1


@pytest.mark.parametrize("kind", ["arguments", "attribute", "message"])
@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups are new in Python 3.11")
def test_so_does_each_member_of_a_group(executor, kind):
    make, expected = awkward_exceptions()[kind]
    group = builtins.ExceptionGroup

    class Failures(group):
        def __new__(cls, errors):
            return super().__new__(cls, "inner", errors)

    def fwd(x):
        if x[0] != 1:
            raise group("solvers failed", [make(), Failures([make(), OverflowError("large")])])
        return x

    with pytest.raises(group, match="solvers failed") as caught:
        backward(finite_difference(executor=executor), fwd, np.ones(2))
    first, inner = caught.value.exceptions
    kinds = [expected, Failures, expected, OverflowError]
    assert list(map(isinstance, [first, inner, *inner.exceptions], kinds)) == [True] * 4
    assert "diverged at step 3" in str(first)
    assert executor.submit(abs, -1).result() == 1


def test_an_exception_loses_only_the_attribute_that_does_not_unpickle(processes):
    make, _ = awkward_exceptions()["arguments"]

    def fwd(x):
        if x[0] != 1:
            error = LookupError("no table")
            error.reason, error.row = make(), 7
            raise error
        return x

    with pytest.raises(LookupError, match=r"^no table$") as caught:
        backward(finite_difference(executor=processes), fwd, np.ones(2))
    assert caught.value.row == 7


def dies_away_from(home):
    return lambda x: x if os.getpid() == home else os._exit(1)


def test_a_dead_process_is_an_error():
    with loky.ProcessPoolExecutor(1) as pool, pytest.raises(futures.BrokenExecutor):
        backward(finite_difference(executor=pool), dies_away_from(os.getpid()), X)


def test_a_dead_dask_worker_is_an_error(dask):
    import distributed

    with pytest.raises(distributed.KilledWorker):
        backward(finite_difference(executor=dask), dies_away_from(os.getpid()), 1.0)


def test_what_does_not_pickle_is_explained(processes, threads):
    lock = threading.Lock()

    def fwd(x):
        with lock:
            return 2 * x

    with raises(ContractError, "box", "do not pickle", "lock", "ThreadPoolExecutor"):
        backward(finite_difference(executor=processes), fwd, X)
    assert_close(backward(finite_difference(executor=threads), fwd, 1.0)[0], 2.0)


def test_the_standard_process_pool_takes_a_lambda():
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(backward(finite_difference(executor=pool), lambda x: x * x, X)[0], 2 * X)


class Recorder(futures.Executor):
    def __init__(self):
        self.sizes = []

    def submit(self, *call):
        packed = pickle.dumps(call)
        self.sizes.append(len(packed))
        function, *arguments = pickle.loads(packed)
        future = futures.Future()
        future.set_result(function(*arguments))
        return future


def test_a_large_input_travels_once_per_chunk():
    recorder, table = Recorder(), np.ones(50_000)
    grad = finite_difference(wrt=[0], executor=recorder)
    assert_close(backward(grad, lambda x, table: x.sum() * table[0], np.ones(500), table)[0], np.ones(500))
    assert len(recorder.sizes) == 32
    assert max(recorder.sizes) < 1.1 * table.nbytes


def test_an_error_cancels_the_chunks_that_wait():
    class Stalled(futures.Executor):
        def submit(self, *call):
            submitted.append(futures.Future())
            if len(submitted) == 1:
                submitted[0].set_exception(OverflowError())
            return submitted[-1]

    submitted = []
    with pytest.raises(OverflowError):
        backward(finite_difference(executor=Stalled()), np.sin, X[:3])
    assert [future.cancelled() for future in submitted] == [False, True, True]


@pytest.mark.parametrize("parallel", [False, True])
def test_progress_shows_a_bar(capsys, threads, parallel):
    grad = finite_difference(progress=True, executor=threads if parallel else None)
    assert_close(backward(grad, np.sin, X)[0], np.cos(X))
    assert "/37" in capsys.readouterr().err


def test_progress_without_tqdm_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        spsa(progress=True)

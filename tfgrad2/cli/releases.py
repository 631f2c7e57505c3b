"""Every supported TensorFlow release, with a Python that it runs on and the pins that it lacks.

`tfgrad2 matrix` and this project's noxfile both read this table. The noxfile loads it before anything is
installed, so it imports only the standard library.
"""

from __future__ import annotations

from typing import NamedTuple


class Row(NamedTuple):
    """The last patch of a minor release. The default rows stand for the releases around them."""

    tensorflow: str
    python: str
    pins: tuple[str, ...] = ()
    default: bool = False

    @property
    def minor(self) -> str:
        return self.tensorflow.rpartition(".")[0]

    def at_patch(self, patch: int) -> Row:
        return self._replace(tensorflow=f"{self.minor}.{patch}")

    @property
    def requirements(self) -> list[str]:
        # Not tensorflow-cpu: tfgrad2 requires `tensorflow`, which pip would then install over it.
        return [f"tensorflow=={self.tensorflow}", *self.pins]


_OLD = ("protobuf<3.21", "h5py<3")
ROWS = (
    Row("1.15.5", "3.7", _OLD, default=True),
    Row("2.0.4", "3.7", _OLD, default=True),
    Row("2.1.4", "3.7", _OLD),
    Row("2.2.3", "3.8", _OLD),
    Row("2.3.4", "3.8", _OLD),
    Row("2.4.4", "3.8", _OLD, default=True),
    Row("2.5.3", "3.8", ("protobuf<3.21",)),
    Row("2.6.5", "3.8"),
    Row("2.7.4", "3.9", ("numpy<1.24",)),
    Row("2.8.4", "3.9", ("numpy<2",)),
    Row("2.9.3", "3.9", ("numpy<2",)),
    Row("2.10.1", "3.9", ("numpy<2",), default=True),
    Row("2.11.1", "3.10", ("numpy<2",)),
    Row("2.12.1", "3.10"),
    Row("2.13.1", "3.10"),
    Row("2.14.1", "3.11", ("numpy<2",)),
    Row("2.15.1", "3.11", default=True),
    # These two need NumPy 1, on which the latest Keras cannot save.
    Row("2.16.2", "3.12", ("keras<3.9",)),
    Row("2.17.1", "3.12", ("keras<3.9",)),
    Row("2.18.1", "3.12"),
    Row("2.19.1", "3.12"),
    # These set no upper limit, and cannot be imported beside NumPy 2.6.
    Row("2.20.0", "3.12", ("numpy<2.6",)),
    Row("2.21.0", "3.12", ("numpy<2.6",)),
    Row("2.22.1", "3.13", ("numpy<2.6",), default=True),
)

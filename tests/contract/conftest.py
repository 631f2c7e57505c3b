import pytest

from tfgrad2.routes import v2
from tfgrad2.testing import MODES


@pytest.fixture(params=[*MODES, "eager_reference"])
def mode(request, monkeypatch):
    """Every mode, and eager again on `tf.custom_gradient`, which the fast path must equal."""
    monkeypatch.setattr(v2, "fast_path", request.param != "eager_reference")
    return request.param.replace("_reference", "")

"""The layout's rules: which module may import which, what stays in `_tf`, and what is public."""

import ast
import re

import pytest

import tfgrad2
from tests.support import ROOT, run_python

pytestmark = pytest.mark.once

#: Top to bottom, as in CONTRIBUTING.md. A part imports only from the lines below its own.
LAYERS = [
    "__init__ __main__",
    "cli",
    "testing keras compat tf1",
    "gradients",
    "overrides",
    "core",
    "_op",
    "routes",
    "shapes",
    "_tf",
    "op",
    "_base",
    "errors",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
SOURCES = sorted((ROOT / "tfgrad2").rglob("*.py"))


def part_of(path):
    return path.relative_to(ROOT / "tfgrad2").parts[0].replace(".py", "")


def imports(source):
    """The dotted name of everything that the source imports, at any depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def upward(part, source):
    targets = {name.split(".")[1] for name in imports(source) if name.startswith("tfgrad2.")}
    return sorted(t for t in targets - {part, "__version__"} if DEPTH[t] <= DEPTH[part])


def private_uses(source):
    found = [
        name for name in imports(source) if re.match(r"tensorflow\.(python|core)|tfgrad2._tf.version", name)
    ]
    return found + re.findall(r"tf\.__internal__|tf\.version|tf\.__version__(?!})", source)


def test_imports_point_down():
    found = {str(path): upward(part_of(path), path.read_text(encoding="utf-8")) for path in SOURCES}
    assert {path: targets for path, targets in found.items() if targets} == {}


def test_private_tensorflow_and_version_checks_stay_in_tf_folders():
    outside = [path for path in SOURCES if "_tf" not in path.relative_to(ROOT).with_suffix("").parts]
    assert [use for path in outside for use in private_uses(path.read_text(encoding="utf-8"))] == []


def foreign_tf(path, source):
    """The imports from a `_tf` whose parent folder does not hold this file."""
    module = ".".join(path.relative_to(ROOT).parts)
    private = [name for name in imports(source) if re.search(r"\._tf\b", name)]
    return [name for name in private if not module.startswith(name.partition("._tf")[0] + ".")]


def test_no_feature_imports_the_tf_folder_of_another():
    assert [name for path in SOURCES for name in foreign_tf(path, path.read_text(encoding="utf-8"))] == []


def test_these_checks_can_fail():
    source = "from tfgrad2._tf import tape\nfrom tfgrad2.overrides._tf import eager"
    assert foreign_tf(ROOT / "tfgrad2/compat/wrappers.py", source) == ["tfgrad2.overrides._tf.eager"]
    assert upward("routes", "def f():\n    from tfgrad2 import core, errors") == ["core"]
    assert len(private_uses("from tensorflow.python.eager import tape\nold = tf.__version__ < '2'")) == 2


def test_neither_route_knows_of_the_other():
    for own, other in [("v1", "v2"), ("v2", "v1")]:
        source = (ROOT / f"tfgrad2/routes/{own}.py").read_text(encoding="utf-8")
        assert not [name for name in imports(source) if name.startswith(f"tfgrad2.routes.{other}")]


PUBLIC = {
    "": "ContractError Error Op OverriddenOp OverrideWarning StepWarning UnsupportedError clip_gradient "
    "current_route deconvnet finite_difference from_jacobian guided_backprop implicit linear "
    "override_gradients reverse_gradient scale_gradient spsa straight_through tf_fn with_gradient",
    "compat": "Defun RegisterGradient custom_op gradient_override_map make_tf_fun patch py_func "
    "register_to_random_name use_gradient",
    "keras": "GradientReversal OpLayer StraightThrough with_overrides",
    "shapes": "broadcast infer like probe reduce unknown",
    "testing": "MODES check_gradient check_modes list_ops run",
}


@pytest.mark.parametrize("submodule", PUBLIC)
def test_the_public_names_are_these_and_the_reference_lists_them(submodule):
    module = getattr(tfgrad2, submodule) if submodule else tfgrad2
    assert sorted(module.__all__) == PUBLIC[submodule].split()
    reference = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    for name in module.__all__:
        assert getattr(module, name).__doc__
        assert re.search(rf"`{name}[(`]", reference)


def test_importing_loads_nothing_heavy_and_patches_nothing():
    code = """
        import sys, tfgrad2
        tfgrad2.finite_difference, tfgrad2.tf_fn, tfgrad2.Op
        assert "tensorflow" not in sys.modules

        import tensorflow as tf
        from tensorflow.python.framework import ops

        def state():
            modules = [m for name, m in list(sys.modules.items()) if name.startswith("tensorflow.python")]
            owners = [*modules, tf.Graph, tf.GradientTape]
            found = {(id(o), k): v for o in owners for k, v in list(vars(o).items()) if callable(v)}
            return {**found, **ops._gradient_registry._registry}

        before = state()
        for name in tfgrad2.__all__ + ["compat", "shapes", "testing"]:
            getattr(tfgrad2, name)
        after = state()
        print([key for key, value in before.items() if after.get(key) is not value])
    """
    assert run_python(code).strip() == "[]"

"""The one patcher: patches nest, come off in any order, and leave those of other libraries alone."""

import itertools
import types

import pytest

from tfgrad2._tf import patcher

pytestmark = pytest.mark.once


def appending(letter):
    return lambda function: lambda *args, **kwargs: function(*args, **kwargs) + letter


@pytest.fixture
def module():
    module = types.ModuleType("module")
    module.function = lambda: ""
    return module


@pytest.mark.parametrize("order", ["".join(order) for order in itertools.permutations("abc")])
def test_patches_come_off_in_any_order(module, order):
    stock, left = module.function, "abc"
    patches = {letter: patcher.Patch(module, "function", appending(letter)) for letter in left}
    for patch in patches.values():
        patch.apply()
    for letter in order:
        assert module.function() == left
        patches[letter].revert()
        left = left.replace(letter, "")
    assert module.function is stock


def test_wrapper_of_another_library_stays(module):
    with patcher.replaced(module, "function", appending("a")):
        theirs = module.function = appending("x")(module.function)
    assert module.function is theirs


def test_set_is_applied_until_its_last_holder_leaves(module):
    patches = patcher.PatchSet()
    patches.acquire("first")
    patches.add(patcher.Patch(module, "function", appending("a")))
    patches.acquire("second")
    patches.release("first")
    assert module.function() == "a"
    patches.release("second")
    assert module.function() == ""


def test_body_patch_reaches_earlier_references():
    def function(first, second="2", *, third="3"):
        return first + second + third

    patch = patcher.BodyPatch(function, appending("a"))
    for _ in range(2):
        patch.apply()
        assert (function("1"), function("1", third="x")) == ("123a", "12xa")
        patch.revert()
        assert function("1") == "123"

"""The exceptions and warnings that tfgrad2 raises."""


class Error(Exception):
    """The base of every error that tfgrad2 raises.

    A running graph raises a `tf.errors.OpError` in its place, whose `message` holds the same class and text.
    """

    # AutoGraph keeps an exception's type only if it has this very constructor; others become StagingError.
    __init__ = Exception.__init__


class ContractError(Error, ValueError):
    """An argument, a result or a gradient is not what the contract or the op's declaration says.

    It is a `ValueError`. The message names the op and the fix.
    """


class UnsupportedError(Error, NotImplementedError):
    """The request is sound, but it cannot be given the right numbers here.

    It is a `NotImplementedError`. A second derivative of a NumPy gradient is one such request.
    """


class OverrideWarning(UserWarning):
    """A rule of a scope matched no op, cannot run, or missed an op that it looks meant for."""


class StepWarning(UserWarning):
    """`finite_difference` found no step that it can trust, or `check_gradient` found the function rough."""

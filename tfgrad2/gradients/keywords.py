"""Pass an op's keywords on to a second function of the user's, such as a Jacobian or a residual."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping

from tfgrad2._base.user_functions import signature_of


def accepted_by(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `function` has a parameter for. A solver's tolerance need not be among them."""
    signature = signature_of(function) if keywords else None
    parameters: Mapping[str, inspect.Parameter] = {} if signature is None else signature.parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in keywords.items() if takes_all or key in parameters}

"""Wraps the functions of other libraries."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any


def follow(
    owner: Any,
    name: str,
    callback: Callable[..., None],
    assign: Callable[[Any, str, Any], None] = setattr,
) -> None:
    """Calls back, with the same arguments, each time `owner.name` has returned."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def followed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(*args, **kwargs)
        return result

    assign(owner, name, followed)


def wrap_if_present(module: ModuleType, path: str, wrap: Callable[[Any], Any]) -> None:
    """`path` is dotted. Another version of the library may not have it."""
    *owners, name = path.split(".")
    try:
        owner = functools.reduce(getattr, owners, module)
        original = getattr(owner, name)
    except AttributeError:
        return
    wrapped = functools.wraps(original, updated=())(wrap(original))
    static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if static else wrapped)

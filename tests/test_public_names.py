"""Every public name has types that say something, and a docstring that can be read alone."""

import dataclasses
import inspect
import re
import typing

import pytest

import sampled_seq_loss as ssl

PUBLIC = {name: getattr(ssl, name) for name in ssl.__all__ if name != "compat"}
PUBLIC |= {f"compat.{name}": getattr(ssl.compat, name) for name in ssl.compat.__all__}


def functions_of(value):
    """A function itself, or the constructor and public methods that the library gives a class."""
    if not inspect.isclass(value):
        return [value]
    bases = [base for base in value.__mro__ if base.__module__.startswith("sampled_seq_loss")]
    members = [(name, member) for base in bases for name, member in vars(base).items()]
    public = [x for name, x in members if name in ("__init__", "__call__") or name[0] != "_"]
    functions = [getattr(member, "__func__", member) for member in public]
    return [x for x in functions if inspect.isfunction(x) and "sampled_seq" in (x.__module__ or "")]


def parameters_of(function):
    parameters = inspect.signature(function).parameters
    return [x for name, x in parameters.items() if name not in ("self", "cls")]


def says_nothing(annotation):
    if annotation in (typing.Any, object, inspect.Parameter.empty):
        return True
    is_union = typing.get_origin(annotation) in (typing.Union, type(int | None))
    return is_union and any(map(says_nothing, typing.get_args(annotation)))


def test_only_arguments_that_are_passed_on_are_untyped():
    functions = {function for value in PUBLIC.values() for function in functions_of(value)}
    parameters = [x for function in functions for x in parameters_of(function)]
    untyped = [x for x in parameters if says_nothing(x.annotation)]
    assert {x.kind.name for x in untyped} == {"VAR_POSITIONAL", "VAR_KEYWORD"}
    assert len(untyped) <= len(parameters) / 10


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_describes_each_argument(name):
    value = PUBLIC[name]
    if dataclasses.is_dataclass(value) or not inspect.isclass(value):
        arguments = list(inspect.signature(value).parameters)
    elif hasattr(value, "_fields"):
        arguments = list(value._fields)
    else:
        constructors = [x for x in functions_of(value) if x.__name__ == "__init__"]
        arguments = [x.name for function in constructors[:1] for x in parameters_of(function)]
    described = re.findall(r"^ +\**(\w+): ", inspect.getdoc(value), re.MULTILINE)
    assert [argument for argument in arguments if argument not in described] == []

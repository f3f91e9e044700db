"""Describes the public interface, and finds the changes that would break a caller.

Each `*_breaks` function takes the released description and the present one, and yields a sentence
for each break.
"""

import ast
import dataclasses
import inspect
import math
from inspect import Parameter

import tensorflow as tf

import sampled_seq_loss as ssl

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
# A new field breaks `a, b = result`. So a tuple may grow only if its docstring has warned of that.
GROWING_TUPLES = {"decode"}


def public_names(module=ssl, inherited=False):
    """`{name: description}` for `__all__` and the members of its classes.

    With `inherited`, the members from Keras count too, since an override may be dropped.
    """
    names = {}
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            names[name], members = "module", public_names(value, inherited)
        elif inspect.isclass(value):
            names[name], members = "class", members_of(value, inherited)
        else:
            names[name], members = describe("function", value), {}
        names |= {f"{name}.{member}": text for member, text in members.items()}
    return names


def members_of(cls, inherited=False):
    package = cls.__module__.partition(".")[0]
    owners = [x for x in cls.__mro__ if inherited or x.__module__.partition(".")[0] == package]
    found = {name for owner in owners for name in vars(owner)}
    members = {"__init__": required_to_make(cls)}
    for name in sorted(found):
        if name.startswith("_") and name not in ("__init__", "__call__"):
            continue
        member = inspect.getattr_static(cls, name)
        if isinstance(member, classmethod | staticmethod):
            members[name] = describe("classmethod", getattr(cls, name))
        elif inspect.isfunction(member):
            members[name] = describe("method", member.__get__(cls))
        elif name != "__init__":
            members[name] = "attribute"
    if dataclasses.is_dataclass(cls):
        members |= {field.name: "attribute" for field in dataclasses.fields(cls)}
    return members


def required_to_make(cls):
    """For an `__init__` from Keras, whose options are Keras's own promise."""
    parameters = [*inspect.signature(cls.__init__).parameters.values()][1:]
    required = [x.name for x in parameters if x.default is x.empty and x.kind in POSITIONAL]
    return f"method({', '.join(required)})"


def describe(kind, value):
    """Such as `function(labels, bias=None, *, k)`. Annotations are left out."""
    if not inspect.isroutine(value):
        return "attribute"
    parameters = inspect.signature(value).parameters.values()
    bare = [x.replace(annotation=x.empty, default=literal_default(x)) for x in parameters]
    return kind + str(inspect.Signature(bare))


def literal_default(parameter):
    """The default, or `...` for an object, whose `repr` may hold an address or a private name."""
    if parameter.default is not parameter.empty:
        try:
            ast.literal_eval(repr(parameter.default))
        except (SyntaxError, ValueError):
            return parameter.default if isinstance(parameter.default, float) else ...
    return parameter.default


def parse(description):
    """The kind and the parameters of a description. Defaults stay source text."""
    kind, bracket, rest = description.partition("(")
    if not bracket:
        return kind, []
    arguments = ast.parse(f"def f({rest}: ...").body[0].args
    positional = [(x, Parameter.POSITIONAL_ONLY) for x in arguments.posonlyargs]
    positional += [(x, Parameter.POSITIONAL_OR_KEYWORD) for x in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    rows = [(*pair, default) for pair, default in zip(positional, defaults, strict=True)]
    rows.append((arguments.vararg, Parameter.VAR_POSITIONAL, None))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        rows.append((argument, Parameter.KEYWORD_ONLY, default))
    rows.append((arguments.kwarg, Parameter.VAR_KEYWORD, None))
    return kind, [
        Parameter(x.arg, way, default=ast.unparse(default) if default else Parameter.empty)
        for x, way, default in rows
        if x is not None
    ]


def name_breaks(released, present):
    for name, description in released.items():
        if name not in present:
            yield f"{name} is gone"
        else:
            yield from (f"{name}: {x}" for x in signature_breaks(description, present[name]))


def signature_breaks(released, present):
    (old_kind, old), (new_kind, new) = parse(released), parse(present)
    if old_kind != new_kind:
        yield f"{old_kind} became {new_kind}"
        return
    named = {x.name: x for x in new if x.kind not in VARIADIC}
    for place, before in enumerate(old):
        if before.kind in VARIADIC:
            places = [i for i, x in enumerate(new) if x.kind == before.kind]
            if not places:
                yield f"`{before}` is gone"
            elif before.kind == Parameter.VAR_POSITIONAL and places != [place]:
                yield f"`{before}` has moved"
        elif (after := named.pop(before.name, None)) is None:
            yield f"`{before.name}` is gone"
        elif after.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"`{before.name}` became {after.kind.description}"
        elif before.kind in POSITIONAL and new.index(after) != place:
            yield f"`{before.name}` has moved"
        elif before.default not in (Parameter.empty, after.default):
            yield f"`{before.name}` no longer defaults to {before.default}"
    yield from (f"`{x.name}` is new and required" for x in named.values() if x.default is x.empty)


def result_fields():
    """The fields of what the functions return. Callers may index a tuple, but not an object."""
    hidden, table = tf.ones([1, 2]), tf.eye(4, 2)
    report = ssl.sampling_report([1], hidden, table, num_sampled=2)
    results = {
        "decode": ssl.decode(lambda ids, state: (state, state), [0], hidden, table, max_length=1),
        "top_k": ssl.top_k(hidden, table, k=1),
        "sampling_report": report,
        "sampling_report.rows": report.rows[0],
    }
    return {name: fields_of(result) for name, result in results.items()}


def fields_of(result):
    if isinstance(result, tuple):
        return {"tuple": True, "fields": list(result._fields)}
    return {"tuple": False, "fields": [field.name for field in dataclasses.fields(result)]}


def field_breaks(released, present, may_grow=False):
    old, new = released["fields"], present["fields"]
    if not released["tuple"]:
        yield from (f"`{name}` is gone" for name in old if name not in new)
    elif not present["tuple"]:
        yield "it is no longer a tuple"
    elif new[: len(old)] != old:
        yield f"its fields no longer start with {old}"
    elif new != old and not may_grow:
        yield f"it no longer unpacks into {old}"


def flag_breaks(released, present):
    for name, old in released.items():
        if (new := present.get(name)) is None:
            yield f"--{name} is gone"
            continue
        yield from (f"--{name} has another {x}" for x in ("type", "default") if old[x] != new[x])
        if (
            new.get("lower_bound", -math.inf) > old.get("lower_bound", -math.inf)
            or new.get("upper_bound", math.inf) < old.get("upper_bound", math.inf)
            or not set(new.get("choices", [])) >= set(old.get("choices", []))
        ):
            yield f"--{name} takes fewer values"

"""Code written for a release must still run: the interface may grow, and may not break."""

import collections
import dataclasses
import json
import types

import pytest

from tests.released import RELEASES, programs, signatures

INTERFACES = {
    release.name: json.loads((release / "interface.json").read_text()) for release in RELEASES
}
# Defaults that have changed on purpose. The changelog has the upgrade step for each.
NEW_DEFAULTS = {
    "SampledSoftmax.__init__: `num_sampled` no longer defaults to 1024",
    "from_model: `num_sampled` no longer defaults to 2048",
}
NEW_FLAG_DEFAULTS = {
    program: {"--num_sampled has another default"}
    for program in ("language_model", "playlist", "recommend", "translate")
}
NEW_FLAG_DEFAULTS["recommend"].add("--sampler has another default")
NEW_FLAG_DEFAULTS["translate"].add("--max_length has another default")


@pytest.mark.parametrize("version", INTERFACES)
def test_released_names_take_the_same_arguments(version):
    present = signatures.public_names(inherited=True)
    breaks = signatures.name_breaks(INTERFACES[version]["names"], present)
    assert set(breaks) - NEW_DEFAULTS == set()


@pytest.mark.parametrize("version", INTERFACES)
def test_released_results_keep_their_fields(version):
    present = signatures.result_fields()
    for name, released in INTERFACES[version]["results"].items():
        may_grow = name in signatures.GROWING_TUPLES
        assert list(signatures.field_breaks(released, present[name], may_grow)) == [], name


@pytest.mark.parametrize("program", sorted({x for y in INTERFACES.values() for x in y["flags"]}))
def test_released_programs_keep_their_flags(program):
    present = programs.flags_of(program)
    for version, interface in INTERFACES.items():
        released = interface["flags"].get(program, {})
        breaks = signatures.flag_breaks(released, present)
        changed = NEW_FLAG_DEFAULTS.get(program, set()) if released and version < "0.3" else set()
        assert set(breaks) == changed, version


@pytest.mark.parametrize(
    ("released", "present", "breaks"),
    [
        ("(a, b=1, *, c, d=2)", "(a, b=1, *, c, d=2)", []),
        ("(a, *, c)", "(a, b=1, *, d=2, c, **more)", []),
        ("(a, /, *, b)", "(a, b=1)", []),
        ("(*, a, b)", "(*, b, a)", []),
        ("(a, *args, **kwargs)", "(a, *rest, b=1, **options)", []),
        ("(a, b=1)", "(a)", ["`b` is gone"]),
        ("(a, b=1)", "(a, **kwargs)", ["`b` is gone"]),
        ("(a)", "(b)", ["`a` is gone", "`b` is new and required"]),
        ("(a, b)", "(b, a)", ["`a` has moved", "`b` has moved"]),
        ("(a, b=1)", "(a, c=2, b=1)", ["`b` has moved"]),
        ("(a, b=1)", "(a, *, b=1)", ["`b` became keyword-only"]),
        ("(a)", "(a, /)", ["`a` became positional-only"]),
        ("(a='mean')", "(a='sum')", ["`a` no longer defaults to 'mean'"]),
        ("(a=0)", "(a=False)", ["`a` no longer defaults to 0"]),
        ("(*, a=None)", "(*, a)", ["`a` no longer defaults to None"]),
        ("(a)", "(a, *, b)", ["`b` is new and required"]),
        ("(a, **kwargs)", "(a)", ["`**kwargs` is gone"]),
        ("(a, *args)", "(a, b=1, *args)", ["`*args` has moved"]),
    ],
)
def test_the_check_of_signatures(released, present, breaks):
    assert list(signatures.signature_breaks(f"method{released}", f"method{present}")) == breaks


def test_the_check_of_names():
    class Base:
        def inherited(self, a: int = 1) -> None: ...

    class Head(Base):
        size = property(lambda self: 1)

        def __call__(self, a, *, b="x"): ...

        def _private(self): ...

        @classmethod
        def make(cls, a): ...

    module = types.SimpleNamespace(__all__=["Head", "loss"], Head=Head, loss=lambda a, b=(1,): a)
    released = signatures.public_names(module)
    assert released == {
        "Head": "class",
        "Head.__init__": "method()",
        "Head.__call__": "method(a, *, b='x')",
        "Head.inherited": "method(a=1)",
        "Head.make": "classmethod(a)",
        "Head.size": "attribute",
        "loss": "function(a, b=(1,))",
    }
    Head.added, Head.size, module.__all__ = 1, lambda self: 1, ["Head"]
    breaks = signatures.name_breaks(released, signatures.public_names(module))
    assert list(breaks) == ["Head.size: attribute became method", "loss is gone"]


def test_a_default_that_is_an_object_is_not_described():
    marker = object()
    present = signatures.describe("function", lambda a, b=marker, c=float("inf"): a)
    assert present == "function(a, b=Ellipsis, c=inf)"
    assert list(signatures.signature_breaks("function(a)", present)) == []


def a_tuple(names):
    return signatures.fields_of(collections.namedtuple("Result", list(names))(*names))


def an_object(names):
    return signatures.fields_of(dataclasses.make_dataclass("Result", list(names))(*names))


@pytest.mark.parametrize(
    ("released", "present", "may_grow", "breaks"),
    [
        (a_tuple("ab"), a_tuple("ab"), False, []),
        (a_tuple("ab"), a_tuple("abc"), True, []),
        (a_tuple("ab"), a_tuple("abc"), False, ["it no longer unpacks into ['a', 'b']"]),
        (a_tuple("ab"), a_tuple("acb"), True, ["its fields no longer start with ['a', 'b']"]),
        (a_tuple("ab"), a_tuple("a"), True, ["its fields no longer start with ['a', 'b']"]),
        (a_tuple("ab"), an_object("ab"), True, ["it is no longer a tuple"]),
        (an_object("ab"), an_object("bca"), False, []),
        (an_object("ab"), an_object("ac"), False, ["`b` is gone"]),
    ],
)
def test_the_check_of_fields(released, present, may_grow, breaks):
    assert list(signatures.field_breaks(released, present, may_grow)) == breaks


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        ({"lower_bound": 0, "choices": ["1", "2", "3"]}, []),
        ({"default": "2"}, ["--k has another default"]),
        ({"type": "float"}, ["--k has another type"]),
        ({"lower_bound": 2}, ["--k takes fewer values"]),
        ({"upper_bound": 9}, ["--k takes fewer values"]),
        ({"choices": ["1"]}, ["--k takes fewer values"]),
        (None, ["--k is gone"]),
    ],
)
def test_the_check_of_flags(change, breaks):
    flag = {"type": "int", "default": "1", "lower_bound": 1, "choices": ["1", "2"]}
    present = {"added": flag} | ({} if change is None else {"k": flag | change})
    assert list(signatures.flag_breaks({"k": flag}, present)) == breaks

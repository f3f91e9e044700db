"""Shows what each cost follows: `python benchmarks/growth.py`.

The first rows multiply one size by ten. The others time uneven input against even input.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

from absl import app, flags

from measuring import on_tensorflow, timing
from measuring.on_tensorflow import Comparison
from measuring.timing import Contender
from workloads import sized, uneven
from workloads.sized import Sizes

_Setting = TypeVar("_Setting")

BASE, FEW = Sizes(), Sizes(T=4)
# For each call: what builds it, the sizes that it starts from, and those that grow.
CALLS: dict[str, tuple[Callable[[Sizes], Contender], Sizes, tuple[str, ...]]] = {
    "sampled": (sized.sampled, BASE, ("B", "T", "V", "S")),
    "sampled with likely": (
        lambda x: sized.sampled(x, "sequence", likely=True),
        Sizes(S=128),
        ("listed",),
    ),
    "exact": (sized.exact, FEW, ("B", "T", "V")),
    "exact with exclude": (lambda x: sized.exact(x, x.lists(x.inputs().labels)), FEW, ("listed",)),
    "top_k": (sized.top_k, FEW, ("B", "V", "k")),
    "top_k with exclude": (lambda x: sized.top_k(x, exclude=x.lists()), FEW, ("listed",)),
    "top_k with shortlist": (lambda x: sized.top_k(x, shortlist=x.lists()), FEW, ("listed",)),
    "decode": (sized.decode, Sizes(B=8, max_length=20), ("B", "V", "max_length")),
}


def pair(
    title: str, rounds: int, build: Callable[[_Setting], Contender], *settings: _Setting
) -> Comparison:
    return title, rounds, lambda: [build(setting) for setting in settings]


def tenfold() -> Iterator[Comparison]:
    for call, (build, sizes, names) in CALLS.items():
        for name in names:
            yield pair(f"{call}, ten times {name}", 5, build, sizes.times_ten(name), sizes)


def uneven_input() -> Iterator[Comparison]:
    ids = uneven.one_long_list(BASE)
    yield pair("exact, one long exclude / none", 5, functools.partial(sized.exact, BASE), ids, None)
    yield (
        "top_k, one long exclude / none",
        5,
        lambda: [sized.top_k(BASE, exclude=ids), sized.top_k(BASE)],
    )
    rows = Sizes(B=2048, T=1)
    for title, sizes in {"64 rows": BASE, "2,048 rows": rows}.items():
        evaluate = functools.partial(sized.evaluation, sizes)
        yield pair(
            f"forward, {title}, one long exclude / none",
            9,
            evaluate,
            uneven.one_long_list(sizes),
            None,
        )
    yield pair("one step with 1,000 labels / with 2", 20, uneven.ragged_labels, 1000, 2)
    ending = functools.partial(sized.decode, ends=True)
    yield pair(
        "decode that ends early, limit 20,000 / 50", 5, ending, Sizes(max_length=20_000), BASE
    )
    yield pair("XLA compilation, V=1,000,000 / 40,000", 3, uneven.compilation, 10**6, 40_000)
    # Each step's draw holds the lists of all rows, so the second side draws as many.
    listing = Sizes(S=128, listed=20)
    drawing = dataclasses.replace(listing, S=listing.S + listing.B * listing.listed)
    yield (
        "timestep, likely / as many drawn",
        10,
        lambda: [sized.sampled(listing, "timestep", True), sized.sampled(drawing, "timestep")],
    )
    yield pair(
        "learned sampler, XLA, V=4,000,000 / 40,000",
        50,
        uneven.learned_under_xla,
        4 * 10**6,
        40_000,
    )
    yield "top_k, k=10,000 / matmul and tf.math.top_k", 3, lambda: uneven.many_best(10_000)
    yield "eager sampled / eager tf.nn", 100, uneven.eager_calls
    # Last, since it changes the process.
    yield pair(
        "deterministic RowAdam, V=1,000,000 / 40,000",
        20,
        uneven.deterministic_update,
        10**6,
        40_000,
    )


def main(_: list[str]) -> None:
    print(on_tensorflow.describe_machine())
    on_tensorflow.report([*tenfold(), *uneven_input()])


if __name__ == "__main__":
    flags.adopt_module_key_flags(timing)
    app.run(main)

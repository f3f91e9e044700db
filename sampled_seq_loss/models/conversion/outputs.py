"""Which of a model's outputs holds the logits, and what `compile` says of each."""

import dataclasses
from collections.abc import Sequence

import keras

from sampled_seq_loss.base.private_apis import graph_of
from sampled_seq_loss.base.types import Nested


@dataclasses.dataclass(frozen=True)
class Output:
    """One of a model's outputs."""

    position: int  # Among the flattened ones.
    count: int  # How many the model has.
    names: Sequence[int | str]  # Its position, its key, and its layer's name.

    def entry_of(self, structure: Nested) -> Nested:
        """Its own in a list or dict with one for each output; anything else holds for all."""
        if isinstance(structure, dict):
            return next((structure[name] for name in self.names if name in structure), None)
        if isinstance(structure, list | tuple) and len(structure) == self.count:
            return structure[self.position]
        return structure

    def given(self, argument: str, structure: Nested) -> Nested:
        """`entry_of` for an argument that must have one."""
        if isinstance(structure, dict) and not any(name in structure for name in self.names):
            raise ValueError(
                f"As a dict, `{argument}` must name the logits, as one of {list(self.names)}. "
                f"Received: the keys {list(structure)}."
            )
        return self.entry_of(structure)


def outputs_of(model: keras.Model, results: Nested) -> list[Output]:
    """`results` are what a call gave."""
    paths = [path for path, _ in keras.tree.flatten_with_path(results)]
    layers = getattr(graph_of(model), "output_names", None) or [None] * len(paths)
    return [
        Output(i, len(paths), (i, *(x for x in (*path[-1:], layer) if isinstance(x, str))))
        for i, (path, layer) in enumerate(zip(paths, layers, strict=True))
    ]


def choose_output(model: keras.Model, outputs: list[Output], name: int | str | None) -> Output:
    """The one with that name. By default the only one, or the only one with a compiled loss."""
    if name is not None:
        found = [output for output in outputs if name in output.names]
    else:
        loss = model.loss if model.compiled else None
        found = [x for x in outputs if len(outputs) == 1 or x.entry_of(loss) is not None]
    if len(found) != 1:
        raise ValueError(
            f"`output` must name the logits of {model.name!r}, unless just one output has a "
            f"compiled loss. Received: {name!r}, for outputs named {[x.names for x in outputs]}."
        )
    return found[0]

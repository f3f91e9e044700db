"""Which of a model's outputs holds the logits, and what `compile` says of each."""

import dataclasses

import keras

from sampled_seq_loss.base.types import Nested


@dataclasses.dataclass(frozen=True)
class Output:
    """One of a model's outputs."""

    position: int  # Among the flattened ones.
    names: tuple[int | str, ...]  # Its index or key, and its layer's name.

    def entry_of(self, structure: Nested) -> Nested:
        """Its own in a list or dict with one for each output; anything else holds for all."""
        if isinstance(structure, dict):
            return next((structure[name] for name in self.names if name in structure), None)
        if not isinstance(structure, list | tuple):
            return structure
        entries = keras.tree.flatten(structure)
        return entries[self.position] if self.position < len(entries) else None


def outputs_of(model: keras.Model, results: Nested) -> list[Output]:
    """`results` are what a call gave."""
    paths = [path for path, _ in keras.tree.flatten_with_path(results)]
    layers = getattr(model, "output_names", None) or [None] * len(paths)
    return [
        Output(position, (position, *(x for x in (*path[-1:], layer) if isinstance(x, str))))
        for position, (path, layer) in enumerate(zip(paths, layers, strict=True))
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

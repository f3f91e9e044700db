"""Layers that a tower or `seen` shares with the body. Keras would load them as separate copies."""

import keras

from sampled_seq_loss.base.private_apis import parts_of

# Positions in a part and in the body, since a subclassed model makes its layers under new names.
Shared = list[list[int]]


def find_shared(name: str, part: keras.Layer, body: keras.Layer) -> Shared:
    """The outermost layers of the argument `name` that are in `body` too."""
    in_part, in_body = parts_of(part), parts_of(body)

    def search(layer: keras.Layer) -> Shared:
        if layer in in_body:
            return [[in_part.index(layer), in_body.index(layer)]]
        if _is_rebuildable(layer):
            return [pair for child in layer.layers for pair in search(child)]
        if common := [x for x in parts_of(layer) if x in in_body and x.weights]:
            raise ValueError(
                f"To be saved, `{name}` must be a layer of the body, or share layers with it only "
                f"as a functional or sequential model. Received: {layer.name!r}, which shares "
                f"{common[0].name!r}. Have the body call {layer.name!r} itself."
            )
        return []

    return search(part)


def with_shared(part: keras.Layer, body: keras.Layer, shared: Shared) -> keras.Layer:
    """A loaded `part`, with the body's layers in place of its copies of them."""
    in_part, in_body = parts_of(part), parts_of(body)
    originals = {in_part[own]: in_body[other] for own, other in shared}

    def rebuild(layer: keras.Layer) -> keras.Layer:
        if layer in originals:
            return originals[layer]
        if not isinstance(layer, keras.Layer) or not any(x in originals for x in parts_of(layer)):
            return layer
        return keras.models.clone_model(layer, clone_function=rebuild)

    return rebuild(part)


def _is_rebuildable(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Sequential | keras.Function)

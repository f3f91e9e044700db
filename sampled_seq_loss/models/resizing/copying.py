"""A new model like an old one, with more classes. Its weights are still the initial ones."""

import inspect
import tempfile
from collections.abc import Iterable, Iterator

import keras

from sampled_seq_loss.base.private_apis import layers_of
from sampled_seq_loss.base.types import Config
from sampled_seq_loss.models.conversion.trainer import Trainer
from sampled_seq_loss.models.model import SequenceModel
from sampled_seq_loss.sampling.frequencies import decode_counts, encode_counts, extend_counts


def final_layer_of(model: SequenceModel) -> keras.Layer | None:
    """The layer that makes the logits of a converted model."""
    return model.body.final.owner if isinstance(model, Trainer) else None


def copy_with_size(model: SequenceModel, size: int) -> SequenceModel:
    """Edits the model's config, and builds what that describes."""
    config, old = keras.saving.serialize_keras_object(model), model.head.vocab_size
    config.pop("compile_config", None)
    final = getattr(final_layer_of(model), "name", None)
    layers = layers_of(model)
    lambdas = {x.name: x for x in layers if isinstance(x, keras.layers.Lambda)}
    objects = by_name([*layers, model.head.sampler])
    for described in _described_objects(config):
        _resize(described, old, size, final)
        if described["class_name"] == "Lambda" and described["config"]["name"] in lambdas:
            objects |= _use_live_functions(
                described["config"], lambdas[described["config"]["name"]]
            )
    copy = keras.saving.deserialize_keras_object(config, objects, safe_mode=False)
    for one, other in zip(layers, layers_of(copy), strict=False):
        if type(one) is type(other):
            _copy_vocabulary(one, other)
    return copy


def _copy_vocabulary(one: keras.Layer, other: keras.Layer) -> None:
    """No config holds it."""
    if hasattr(one, "save_assets"):
        with tempfile.TemporaryDirectory() as folder:
            one.save_assets(folder)
            other.load_assets(folder)


def by_name(parts: Iterable[object]) -> dict[str, object]:
    """The user's own classes and functions among `parts`, so that they need not be registered."""
    kinds = [x if inspect.isfunction(x) else type(x) for x in parts]
    return {x.__name__: x for x in kinds if not x.__module__.startswith(("keras.", "builtins"))}


def _described_objects(config: object) -> Iterator[Config]:
    if isinstance(config, dict):
        if "class_name" in config and isinstance(config.get("config"), dict):
            yield config
        config = list(config.values())
    for part in config if isinstance(config, list | tuple) else ():
        yield from _described_objects(part)


def _resize(described: Config, old: int, size: int, final: str | None) -> None:
    settings, package = described["config"], (described.get("module") or "").split(".")[0]
    if package == "sampled_seq_loss":
        keys = ["vocab_size", "num_sampled"]  # A sample of exactly V asks for the exact loss.
        if "counts" in settings:
            counts = decode_counts(settings)["counts"]
            settings["counts"] = encode_counts(extend_counts(counts, size))
    elif package == "keras" or described["class_name"] in ("Functional", "__keras_tensor__"):
        keys = ["input_dim", "units"] if settings.get("name") == final else ["input_dim"]
        if settings.get("name") == final and "output_shape" in settings:
            shape = keras.saving.deserialize_keras_object(settings["output_shape"])
            settings["output_shape"] = [*shape[:-1], size]
    else:  # Nothing says which argument of a user's class is the size, but its value.
        keys = list(settings)
    for key in keys:
        if type(settings.get(key)) is int and settings[key] == old:
            settings[key] = size
            for name in ("embeddings_initializer", "kernel_initializer", "bias_initializer"):
                if _holds_values(settings.get(name)):
                    settings[name] = "zeros"


def _holds_values(initializer: object) -> bool:
    """A constant may be an array of the old size."""
    return isinstance(initializer, dict) and initializer["class_name"] == "Constant"


def _use_live_functions(settings: Config, layer: keras.layers.Lambda) -> dict[str, object]:
    """From its config a `Lambda` would lose its mask, and its function's globals.

    Returns the custom object that `settings` now name.
    """
    name = f"function_of_{layer.name}"
    function = {"module": "builtins", "class_name": "function", "registered_name": name}
    settings |= {"function": function | {"config": name}, "mask": layer.mask}
    return {name: layer.function}

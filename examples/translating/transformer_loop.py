"""Trains a plain Keras Transformer through `from_model`."""

import keras
import tensorflow as tf

import sampled_seq_loss
from text_data.bitext import Bitext
from text_data.vocabulary import PAD
from text_models.transformer import Transformer
from text_training import options
from text_training.keras_loop import FitLoop
from translating import choices


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    """Rises to `peak`, and then falls as 1 / sqrt(step), so a run can be extended at will."""

    def __init__(self, peak: float, steps: int) -> None:
        self.peak, self.steps = peak, steps

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        progress = (tf.cast(step, tf.float32) + 1) / self.steps
        return self.peak * tf.minimum(progress, tf.math.rsqrt(progress))


class TransformerLoop(FitLoop):
    """`network` is the plain model, and `model` the trainer that shares its variables."""

    def __init__(self, data: Bitext, max_tokens: int | None) -> None:
        rate = WarmUp(options.LEARNING_RATE.value, choices.WARMUP_STEPS.value)
        super().__init__(data.train, options.loss_name(), max_tokens, rate, global_clipnorm=1.0)
        source, target = data.languages.source, data.languages.target
        sizes = options.HIDDEN_SIZE.value, choices.LAYERS.value, choices.DROPOUT.value
        self.network = Transformer(len(source), len(target), *sizes)
        # Assigned, since as the layer's initialiser it would tie the model to the library.
        self.network.to_logits.bias.assign(
            sampled_seq_loss.UnigramBias(target.counts)([len(target)])
        )

        num_sampled, sampler = options.sampling(self.loss, len(target))
        trainer = sampled_seq_loss.from_model(
            self.network,
            num_sampled,
            sampler or sampled_seq_loss.UnigramSampler(target.counts),
            ignore_class=PAD,
            label_smoothing=choices.LABEL_SMOOTHING.value,
        )
        self.compile(trainer)

    @property
    def weights(self) -> list[keras.Variable]:
        """With the state of dropout. The network's own come first, so they can be loaded alone."""
        return self.model.variables

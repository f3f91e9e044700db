"""What an error calls the arguments, since the public entry points name them differently."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class ArgumentNames:
    """Phrases for error messages. The defaults are those of `sampled_softmax_loss`."""

    labels: str = "`labels`"
    hidden: str = "`hidden`"
    weights: str = "`weights`"
    lengths: str = "`lengths`"
    vocab_size: str = "V"
    state: str = "hidden state"  # What each label belongs to.
    steps: str = "steps"  # What `lengths` counts.
    place: str = " at row {row}, step {step}"
    padding_advice: str = "If that is padding, set `ignore_class`, `lengths` or `weights`."
    signed_weights_advice: str = ' For weights of both signs use "mean_nonzero".'

    @property
    def bare_hidden(self) -> str:
        """One word for `hidden`, to stand before its shape."""
        word = self.hidden.strip("`")
        return word if word.isidentifier() else "hidden"


LOSS_NAMES = ArgumentNames()
MODEL_NAMES = ArgumentNames(
    labels="`y`",
    hidden="the body's output",
    weights="`sample_weight`",
    padding_advice="If that is padding, set the head's `ignore_class`, or `sample_weight`.",
    signed_weights_advice="",
)


def quoted(name: str) -> str:
    """A plain argument name in backticks. A phrase of `ArgumentNames` is ready as it is."""
    return f"`{name}`" if name.isidentifier() else name

"""Adam whose cost, for a sparse gradient, follows the rows in it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from sampled_seq_loss.base.checks import is_number, require_int, require_number
from sampled_seq_loss.base.keras_objects import require_tensorflow_backend, serializable
from sampled_seq_loss.base.merging import is_sparse, map_values, whole_gradients
from sampled_seq_loss.base.private_apis import (
    OptimizerHooks,
    has_weight_decay,
    unwrap_variable,
    variable_index,
    variables_of,
)
from sampled_seq_loss.base.replicas import call_unless, local_copy
from sampled_seq_loss.base.seeds import other_seed
from sampled_seq_loss.base.tensors import type_of_sums
from sampled_seq_loss.base.tracing import without_autograph
from sampled_seq_loss.base.types import Config, Gradient, ScalarLike, TensorLike, Variable
from sampled_seq_loss.optimizers.accumulating import Accumulation
from sampled_seq_loss.optimizers.adam_rule import Rates, State, update_rows, update_whole
from sampled_seq_loss.optimizers.clipping import clip
from sampled_seq_loss.optimizers.decay import exclude_positions, undecayed_positions
from sampled_seq_loss.optimizers.rounding import HALF_TYPES, round_stochastically
from sampled_seq_loss.optimizers.settling import settle
from sampled_seq_loss.optimizers.skipping import update_if_finite

LearningRate: TypeAlias = (
    float | keras.optimizers.schedules.LearningRateSchedule | Callable[[], ScalarLike]
)


@serializable
class RowAdam(OptimizerHooks, keras.optimizers.Optimizer):
    """Adam for dense gradients, and for `tf.IndexedSlices` an update of their rows alone.

    At step `t`, a row with the gradient `g` that was last updated `k` steps ago gets

        v = beta_2**k * v + (1 - beta_2) * g**2
        w -= learning_rate * g / (sqrt(v / (1 - beta_2**t)) + epsilon)

    So `v` is the second moment that Adam would have, and the row makes at once the movement that
    Adam's momentum would spread over the next steps. Lazy Adam drops most of that movement.

    Gradients are summed over replicas and repeated rows first, then clipped, and stay sparse. A
    half-precision variable is rounded stochastically, so that it keeps small updates on average.
    A step with a NaN or an infinity in any gradient is skipped: it changes no weight and no state.

    Args:
        learning_rate: A number, a Keras schedule, or a function without arguments.
        beta_1: The decay of the first moment, which only dense gradients use.
        beta_2: The decay of the second moment.
        epsilon: A positive number that keeps the denominator from zero.
        weight_decay: Decoupled, as in AdamW. A row makes up for the steps that left it out when
            it is next updated.
        sparse_only: Patterns for the names of variables that never get a dense gradient, such as
            `["embeddings"]`. They keep no first moment, which saves a copy of each.
        gradient_accumulation_steps: Updates once for this many calls of `apply`, with the mean of
            their gradients. In a `SequenceModel` they count by their real tokens, as in one batch.
            `get_config` has the number, and Keras's attribute of this name stays None.
        **kwargs: Those of `keras.optimizers.Optimizer`, such as `clipnorm`, `global_clipnorm`,
            `clipvalue` and `loss_scale_factor`.

    Examples:
        >>> table = tf.Variable(tf.ones([4, 1]))
        >>> gradient = tf.IndexedSlices(tf.constant([[3.0], [-1.0]]), tf.constant([2, 2]))
        >>> RowAdam(0.25).apply([gradient], [table])
        >>> table.numpy().round(4).ravel().tolist()
        [1.0, 1.0, 0.75, 1.0]

    Reference: Kingma and Ba 2015, "Adam: A Method for Stochastic Optimization".
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        *,
        weight_decay: float | None = None,
        sparse_only: Sequence[str] = (),
        gradient_accumulation_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        require_tensorflow_backend("RowAdam")
        if (steps := gradient_accumulation_steps) is not None:
            steps = require_int("gradient_accumulation_steps", steps, 1, 2**31 - 1)
        for name, value in {"beta_1": beta_1, "beta_2": beta_2}.items():
            require_number(name, value, "from 0 to below 1", lambda x: 0 <= x < 1)
        require_number("epsilon", epsilon, "above 0", lambda x: x > 0)
        for name in ("clipnorm", "global_clipnorm", "clipvalue", "loss_scale_factor"):
            if kwargs.get(name) is not None:
                require_number(name, kwargs[name], "above 0, or None", lambda x: x > 0)
        if weight_decay is not None:
            require_number("weight_decay", weight_decay, "from 0 on, or None", lambda x: x >= 0)
        if is_number(learning_rate):
            require_number("learning_rate", learning_rate, "from 0 on", lambda x: x >= 0)
            learning_rate = float(learning_rate)
            if learning_rate * (weight_decay or 0) >= 1:
                raise ValueError(
                    "`weight_decay` must be below 1 / `learning_rate`, or one step would wipe out "
                    f"the weights. Received: {weight_decay} and {learning_rate}."
                )
        super().__init__(learning_rate, weight_decay=weight_decay, **kwargs)
        self.beta_1, self.beta_2, self.epsilon = float(beta_1), float(beta_2), float(epsilon)
        self.sparse_only = _read_patterns(sparse_only)
        self._strategy = tf.distribute.get_strategy()
        # Keras must not know of it, or it would accumulate too, in dense tables.
        self._accumulation = Accumulation(steps, self._strategy) if steps and steps > 1 else None
        self._names: list[str] = []
        # What is known of `exclude_from_weight_decay`: its names, and from `build` on, positions.
        self._undecayed_names: tuple[str, ...] = ()
        self._undecayed: tuple[int, ...] = ()

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Leaves these variables, and those whose names match, out of the weight decay.

        Call it before the first update. Saving the optimiser keeps the choice.
        """
        super().exclude_from_weight_decay(var_list, var_names)
        self._undecayed_names, self._undecayed = tuple(var_names or ()), ()

    def build(self, variables: Sequence[Variable]) -> None:
        if self.built:
            return
        variables = list(variables)
        # A loaded model's variables may have other paths than those that `sparse_only` is for.
        loaded = len(self._names) == len(variables)
        names = list(self._names) if loaded else [_name_of(variable) for variable in variables]
        for pattern in self.sparse_only:
            if not any(re.search(pattern, name) for name in names):
                raise ValueError(
                    f"Each of `sparse_only` must match a variable's name. Received: {pattern!r}, "
                    f"for the variables {names}."
                )
        exclude_positions(self, variables, self._undecayed)
        super().build(variables)
        self._undecayed = tuple(undecayed_positions(self, variables))
        self._names = names if self.sparse_only else []
        self._states = [
            list(self._new_state(variable, any(re.search(x, name) for x in self.sparse_only)))
            for variable, name in zip(variables, names, strict=True)
        ]

    def _new_state(self, variable: Variable, sparse_only: bool) -> State:
        stored, shape = unwrap_variable(variable), tuple(variable.shape)
        # In half precision beta_2 * v rounds to v, and small squares to zero.
        dtype = type_of_sums(stored.dtype).name

        def add(name: str, shape: tuple[int, ...], dtype: str) -> keras.Variable:
            prefix = re.sub("[/:]", "_", _name_of(variable))
            return self.add_variable(shape, dtype=dtype, name=f"{prefix}_{name}")

        with tf.init_scope(), self._strategy.extended.colocate_vars_with(stored):
            return State(
                momentum=None if sparse_only else add("momentum", shape, dtype),
                momentum_stamp=None if sparse_only else add("momentum_stamp", (), "float64"),
                velocity=add("velocity", shape, dtype),
                clock=add("clock", (2,), "float64"),
                stamps=add("stamps", (*shape[:1], 2), "float64"),
            )

    @without_autograph
    def apply(
        self, grads: Sequence[Gradient], trainable_variables: Sequence[Variable] | None = None
    ) -> None:
        """Updates the variables, unless a gradient is not finite. It needs no `merge_rows`."""
        variables = None if trainable_variables is None else list(trainable_variables)
        if variables:
            self.build(variables)  # A branch cannot make variables.

        def update(grads: list[Gradient]) -> None:
            if self.loss_scale_factor is not None:
                grads = [_Divisible(x.values, x.indices) if is_sparse(x) else x for x in grads]
            super(RowAdam, self).apply(grads, variables)

        def start_averages(_: None) -> None:
            self._update_model_variables_moving_average(variables_of(self))

        def accumulate(grads: list[Gradient]) -> None:
            own = variables or variables_of(self)
            if accumulation is None or not grads or len(grads) != len(own):
                update(grads)  # If they do not fit, Keras says so.
            else:
                if self.use_ema:  # Or they would be zero until the first update.
                    call_unless(self.iterations > 0, start_averages, None)
                accumulation.add(grads, [(variable_index(self, x), x) for x in own], update)

        accumulation = self._accumulation
        update_if_finite(accumulate, list(grads))

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """As in Keras, which would give the variables averages of zero if no step has counted."""
        finalize = super().finalize_variable_values
        tf.cond(self.iterations > 0, lambda: finalize(var_list), lambda: None)

    def load_own_variables(self, store: Mapping[str, TensorLike]) -> None:
        """Batches that await an update belong to the weights from before, and are dropped."""
        super().load_own_variables(store)
        if self._accumulation is not None:
            self._accumulation.drop()

    def _check_gradients(self, gradients: list[Gradient], variables: list[Variable]) -> None:
        for gradient, variable in zip(gradients, variables, strict=True):
            if not is_sparse(gradient) and self._state_of(variable).momentum is None:
                raise ValueError(
                    "A variable in `sparse_only` must get a tf.IndexedSlices. Received: a dense "
                    f"gradient for {_name_of(variable)!r}. A regulariser gives one, and so does "
                    "the exact loss, which is the default for few classes. To sample, pass a "
                    "`num_sampled` below V."
                )

    def _state_of(self, variable: Variable) -> State:
        slots = self._states[variable_index(self, variable)]
        return State(*(local_copy(unwrap_variable(slot)) for slot in slots))

    def _prepare(self, gradients: list[Gradient]) -> list[Gradient]:
        widened = map_values(lambda x: tf.cast(x, type_of_sums(x.dtype)), gradients)
        return clip(whole_gradients(widened), self.clipnorm, self.global_clipnorm, self.clipvalue)

    def _begin_updates(
        self, gradients: list[Gradient], variables: list[Variable], learning_rate: ScalarLike
    ) -> dict[str, Rates]:
        """The step's rates, for each type of state."""
        pairs = zip(gradients, variables, strict=True)
        dense = [variable for gradient, variable in pairs if not is_sparse(gradient)]
        debtors = [
            (unwrap_variable(x), self._state_of(x), has_weight_decay(self, x)) for x in dense
        ]
        settle(debtors, (self.beta_1, self.beta_2))
        betas, decay = (self.beta_1, self.beta_2), self.weight_decay or 0.0
        return {
            dtype.name: Rates.of(learning_rate, self.iterations, betas, self.epsilon, decay, dtype)
            for dtype in (tf.float32, tf.float64)
        }

    def update_step(
        self, gradient: Gradient, variable: Variable, learning_rate: dict[str, Rates]
    ) -> None:
        """Updates one variable with a gradient that has each row once. Only `apply` calls it."""
        state = self._state_of(variable)
        rates, decays = learning_rate[state.velocity.dtype.name], has_weight_decay(self, variable)
        update = update_rows if is_sparse(gradient) else update_whole
        update(gradient, variable, state, rates, decays, lambda: self._seed_of(variable))

    def _update_average(self, average: keras.Variable, variable: Variable) -> None:
        """That of `use_ema`, which starts from the variable after the first update."""
        dtype = tf.as_dtype(average.dtype)
        old, new = (tf.cast(unwrap_variable(x), type_of_sums(dtype)) for x in (average, variable))
        momentum = tf.cast(tf.not_equal(self.iterations, 0), old.dtype) * self.ema_momentum
        mean = momentum * old + (1 - momentum) * new
        if dtype in HALF_TYPES:
            mean = round_stochastically(mean, dtype, other_seed(self._seed_of(variable)))
        average.assign(mean)

    def _seed_of(self, variable: Variable) -> tf.Tensor:
        """It follows from the saved state, so replicas agree and a resumed run repeats."""
        return tf.stack([tf.cast(self.iterations, tf.int64), variable_index(self, variable)])

    def get_config(self) -> Config:
        names = "beta_1", "beta_2", "epsilon"
        config: Config = {name: getattr(self, name) for name in names}
        config["gradient_accumulation_steps"] = self._accumulation and self._accumulation.steps
        config |= {"sparse_only": list(self.sparse_only), "variable_names": list(self._names)}
        config |= {
            "undecayed": list(self._undecayed),
            "undecayed_names": list(self._undecayed_names),
        }
        return super().get_config() | config

    @classmethod
    def from_config(
        cls, config: Config, custom_objects: Mapping[str, object] | None = None
    ) -> "RowAdam":
        config = dict(config)
        names = config.pop("variable_names", [])
        undecayed, undecayed_names = config.pop("undecayed", []), config.pop("undecayed_names", [])
        optimizer = super().from_config(config, custom_objects)
        optimizer.exclude_from_weight_decay(var_names=undecayed_names)
        optimizer._names, optimizer._undecayed = list(names), tuple(undecayed)
        return optimizer


def start_rows_now(optimizer: RowAdam, variable: Variable, first: int) -> None:
    """The rows from `first` on are new, so they owe no weight decay for the steps so far."""
    state = State(*optimizer._states[variable_index(optimizer, variable)])
    stamps = state.stamps.numpy()
    stamps[first:] = state.clock.numpy()
    state.stamps.assign(stamps)


class _Divisible(tf.IndexedSlices):
    """Keras divides each gradient by `loss_scale_factor` with `/`, which IndexedSlices lack."""

    def __truediv__(self, divisor: float) -> tf.IndexedSlices:
        return tf.IndexedSlices(self.values / divisor, self.indices)


def _name_of(variable: Variable) -> str:
    return variable.path if isinstance(variable, keras.Variable) else variable.name


def _read_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(patterns, list | tuple) or not all(isinstance(x, str) for x in patterns):
        raise TypeError(f"`sparse_only` must be a list of name patterns. Received: {patterns!r}.")
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"`sparse_only` must hold regular expressions. Received: {pattern!r} ({error})."
            ) from None
    return tuple(patterns)

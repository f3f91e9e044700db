"""Every public name, in every way of running it, against its own eager float64 result.

`REFERENCES` and the other test files tie the eager results to independent references.
"""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as ssl
from sampled_seq_loss import compat
from sampled_seq_loss.base import seeds
from tests import reference
from tests.support import SEED, assert_all_close, make_batch, mirrored, run

# Every number here is exact in half precision, so that only the arithmetic differs.
BATCH = make_batch(lengths=(4, 1, 3))
HIDDEN, TABLE, BIAS = (np.round(x * 8) / 8 for x in BATCH.inputs[1:])
WEIGHTS = np.round(BATCH.weights * 2) / 2
FIXED_IDS, FIXED_COUNTS = np.array([0, 2, 3, 7, 10]), np.arange(12, 0, -1) / 16


def seed():
    """Undoes the replica's part in the seed, so that each draws what one device draws."""
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    return SEED - tf.cast(replica, tf.int64) * seeds._REPLICA_STRIDE


class Case(tf.Module):
    """Holds the variables of one use of a public name."""

    def __init__(self, name, dtype):
        self.table, self.bias = (tf.Variable(tf.cast(x, dtype)) for x in (TABLE, BIAS))
        self.use = CASES[name](self)

    def logits(self, hidden):
        return tf.gather(hidden, [0, 1, 2] * 4, axis=2) + self.bias

    def head(self, **options):
        policy = self.table.dtype.name
        head = ssl.SampledSoftmax(12, 5, dtype=policy, **options)
        head.build([None, 3])
        head.embeddings.assign(self.table)
        head.bias.assign(self.bias)
        self.tracked = [variable.value for variable in head.variables]
        return head


def loss(function, **options):
    def make(case):
        def use(labels, hidden, weights):
            seeded = {"seed": seed()} if "num_sampled" in options else {}
            arguments = labels, hidden, case.table, case.bias
            return function(*arguments, weights=weights, **options, **seeded)

        return use

    return make


def sampled_with(sampler):
    return loss(ssl.sampled_softmax_loss, num_sampled=5, sampler=sampler)


def forwarding_sampler(request):
    fields = {name: getattr(request, name) for name in ("num_sampled", "vocab_size", "labels")}
    return ssl.UniformSampler()(ssl.SampleRequest(**fields, seed=request.seed + 1))


def learned_sampler(case):
    sampler = ssl.LearnedUnigramSampler(12)
    case.tracked = [variable.value for variable in sampler.variables]
    use = sampled_with(sampler)(case)
    return lambda *batch: use(*batch) + use(*batch)  # The second draw is from the first's counts.


def unigram_bias(case):
    case.start = tf.Variable(lambda: ssl.UnigramBias(np.arange(12))([12], case.bias.dtype))
    cooled = ssl.UnigramBias(np.arange(12)[::-1], temperature=0.5)
    # The second is made inside the call, so that it is traced and compiled.
    return lambda labels, hidden, weights: tf.stack([case.start, cooled([12], hidden.dtype)])


def unigram_bias_in_numpy():
    counts = np.r_[0.5, 1:12]
    logs = np.log(counts / counts.sum())
    return np.stack([logs, 0.5 * logs[::-1]])


def merge_rows(case):
    def use(labels, hidden, weights):
        rows = tf.reshape(hidden, [-1, 3])
        slices = tf.IndexedSlices(rows, tf.reshape(labels, [-1]), tf.constant([12, 3]))
        merged = ssl.merge_rows(slices, across_replicas=False)
        return tf.reduce_sum(tf.square(tf.cast(merged.values, tf.float64)))

    return use


def optimizer(make):
    def start(case):
        update = make()
        update.build([case.table])
        case.tracked = [variable.value for variable in update.variables]

        def use(labels, hidden, weights):
            # Each replica has the whole batch, so it takes its share.
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            rows = update.scale_loss(tf.stop_gradient(tf.reshape(hidden, [-1, 3])) / replicas)
            update.apply([tf.IndexedSlices(tf.cast(rows, hidden.dtype), tf.reshape(labels, [-1]))])
            return tf.identity(case.table)

        return use

    return start


def layer(case):
    head = case.head()

    def use(labels, hidden, weights):
        sampled = head.loss(labels, hidden, weights=weights, seed=seed())
        return sampled + tf.reduce_mean(head(hidden))

    return use


def fixed_sampler(request):
    """The same draw on each replica, with unequal counts."""
    return FIXED_IDS[None], tf.gather(FIXED_COUNTS, request.labels), FIXED_COUNTS[FIXED_IDS][None]


def model(case):
    policy = case.table.dtype.name
    body = keras.Sequential([keras.Input([None, 3], dtype=policy), keras.layers.ReLU(dtype=policy)])
    return steps_of(case, ssl.SequenceModel(body, case.head(sampler=fixed_sampler), dtype=policy))


def converted_model(case):
    policy = case.table.dtype.name
    dense = keras.layers.Dense(12, dtype=policy)
    plain = keras.Sequential([keras.Input([None, 3], dtype=policy), dense])
    dense.set_weights([TABLE.T, BIAS])
    trainer = ssl.from_model(plain, 5, fixed_sampler)
    case.tracked = [x.value for x in trainer.variables]
    return steps_of(case, trainer)


def steps_of(case, built):
    built.compile(keras.optimizers.SGD(1.0))
    built.optimizer.build(built.trainable_variables)
    case.model = built
    case.tracked += [x.value for x in (*built.optimizer.variables, *built.metrics_variables)]

    def use(labels, hidden, weights):
        """The loss of a training step, and then the exact loss and the logits."""
        losses = []
        for step in (built.train_step, built.test_step):
            built.reset_metrics()
            losses.append(step((tf.stop_gradient(hidden), labels, weights))["loss"])
        logits = tf.reshape(built(hidden), [-1])
        return tf.concat([tf.cast(tf.stack(losses), logits.dtype), logits], 0)

    return use


def model_in_numpy():
    labels, states, total = BATCH.labels, np.maximum(HIDDEN, 0), WEIGHTS.sum()
    draw = FIXED_IDS, FIXED_COUNTS[labels], FIXED_COUNTS[FIXED_IDS]

    def sampled(table, bias):
        return reference.sampled(labels, states, table, bias, WEIGHTS, draw).sum() / total

    slopes = reference.gradients(sampled, TABLE.copy(), BIAS.copy())
    table, bias = TABLE - slopes[0], BIAS - slopes[1]
    before, after = (
        reference.full(labels, states, *x, WEIGHTS).sum() / total
        for x in [(TABLE, BIAS), (table, bias)]
    )
    return np.r_[before, after, (states @ table.T + bias).ravel()]


def metric_of(kind, *arguments):
    def make(case):
        metric = kind(*arguments)
        case.tracked = [variable.value for variable in metric.variables]
        return lambda labels, hidden, weights: metric(labels, case.logits(hidden), weights)

    return make


def computed_table(case):
    def use(labels, hidden, weights):
        table = ssl.ComputedTable(lambda ids: 2 * tf.gather(case.table, ids), 12)
        return ssl.sampled_softmax_loss(labels[:, 0], hidden, table, num_sampled=5, seed=seed())

    return use


def sequence_loss_class(case):
    per_sequence = compat.SequenceLoss(sum_over_batch=False)
    return lambda labels, hidden, weights: per_sequence(labels, case.logits(hidden), weights)


def sampled_loss_function(case):
    def use(labels, hidden, weights):
        function = compat.sampled_loss_function(case.table, case.bias, 5, seed=seed())
        return function(labels=tf.reshape(labels, [-1]), logits=tf.reshape(hidden, [-1, 3]))

    return use


def masked(function):
    def make(case):
        def use(labels, hidden, weights):
            allowed = tf.range(12) % 3 > 0
            return tf.gather(function(case.logits(hidden), allowed), [1, 2, 5], axis=2)

        return use

    return make


def masked_cross_entropy(case):
    def use(labels, hidden, weights):
        indices = tf.stack([labels, labels * 0 + 3, labels * 0 + 7], -1)
        logits = case.logits(hidden)
        return ssl.masked_cross_entropy(labels, logits, indices=indices, weights=weights)

    return use


def decode(case):
    def use(labels, hidden, weights):
        def step(ids, state):
            return state + tf.gather(case.table, ids), state

        arguments = step, labels[:, 0], hidden[:, 0], case.table, case.bias
        options = {"max_length": 3, "beam_width": 2, "no_repeat": True, "end_id": 1}
        return ssl.decode(*arguments, **options).beam_scores

    return use


def label_ranks(case):
    return lambda y, hidden, w: 1 / ssl.label_ranks(y, hidden, case.table, case.bias, weights=w)


def distillation(stored=False, **options):
    def make(case):
        def use(labels, hidden, weights):
            states = tf.stop_gradient(tf.concat([hidden, -hidden], 2))
            teacher = ssl.Teacher(states, tf.concat([case.table, case.table[::-1]], 1))
            if stored:
                teacher = ssl.TopK(states[..., :2], tf.stack([labels % 6, labels % 5 + 6], 2))
            arguments = teacher, hidden, case.table, case.bias
            return ssl.distillation_loss(*arguments, weights=weights, seed=seed(), **options)

        return use

    return make


def statistics(*arguments, **options):
    return tf.stack(ssl.token_statistics(*arguments, **options))


CASES = {
    "distillation_loss": distillation(num_sampled=11),
    "Teacher": distillation(divergence="jensen_shannon", temperature=2.0),
    "TopK": distillation(stored=True),
    "token_statistics": loss(statistics),
    "masked_softmax": masked(ssl.masked_softmax),
    "masked_log_softmax": masked(ssl.masked_log_softmax),
    "masked_cross_entropy": masked_cross_entropy,
    "top_k": lambda case: lambda y, hidden, w: ssl.top_k(hidden, case.table, case.bias, k=3).values,
    "label_ranks": label_ranks,
    "decode": decode,
    "ctc_loss": lambda case: (
        lambda y, hidden, w: ssl.ctc_loss(y[:, :2] % 11 + 1, case.logits(hidden))
    ),
    "check_finite": lambda case: lambda y, hidden, w: ssl.check_finite(hidden, mask=w) ** 2,
    "LogUniformSampler": sampled_with(ssl.LogUniformSampler()),
    "UniformSampler": sampled_with(ssl.UniformSampler()),
    "UnigramSampler": sampled_with(ssl.UnigramSampler(np.arange(12))),
    "GuidedSampler": sampled_with(ssl.GuidedSampler()),
    "InBatchSampler": sampled_with(ssl.InBatchSampler(np.arange(12), share=0.5)),
    "LearnedUnigramSampler": learned_sampler,
    "UnigramBias": unigram_bias,
    "SampleRequest": sampled_with(forwarding_sampler),
    "sampled_softmax_loss": loss(ssl.sampled_softmax_loss, num_sampled=5, negatives="sequence"),
    "full_softmax_loss": loss(ssl.full_softmax_loss),
    "token_log_probs": loss(ssl.token_log_probs),
    "merge_rows": merge_rows,
    "RowAdam": optimizer(lambda: ssl.RowAdam(0.5, epsilon=1.0, weight_decay=0.5, clipnorm=2.0)),
    "RowLossScaleOptimizer": optimizer(
        lambda: ssl.RowLossScaleOptimizer(ssl.RowAdam(0.5, epsilon=1.0), 4.0)
    ),
    "SampledSoftmax": layer,
    "SequenceModel": model,
    "from_model": converted_model,
    "Perplexity": metric_of(ssl.Perplexity),
    "RecallAtK": metric_of(ssl.RecallAtK, 6),
    "NDCG": metric_of(ssl.NDCG, 6),
    "MeanReciprocalRank": metric_of(ssl.MeanReciprocalRank),
    "ComputedTable": computed_table,
    "compat.sparse_softmax_cross_entropy": lambda case: (
        lambda y, hidden, w: compat.sparse_softmax_cross_entropy(y, case.logits(hidden), w)
    ),
    "compat.sequence_loss": lambda case: (
        lambda y, hidden, w: compat.sequence_loss(case.logits(hidden), y, w)
    ),
    "compat.SequenceLoss": sequence_loss_class,
    "compat.sampled_loss_function": sampled_loss_function,
}
REFERENCES = {"UnigramBias": unigram_bias_in_numpy, "SequenceModel": model_in_numpy}
# They return NumPy arrays or Python objects, and so run in no graph.
EAGER_ONLY = {
    "PlainModelCheckpoint",
    "batch_by_tokens",
    "count_labels",
    "partition_corpus",
    "resize_vocabulary",
    "sampling_report",
}
# They describe what the other names take or return.
TYPES = {"Decoded", "Sampler", "SamplingReport", "TokenStatistics"}
# They exist to raise errors, which XLA cannot.
NOT_COMPILED = {"check_finite", "ctc_loss"}
FUNCTIONS = [name for name in CASES if name.removeprefix("compat.").islower()]
TOLERANCES = {"float64": 1e-6, "float32": 1e-5, "float16": 0.004, "bfloat16": 0.03}


def inputs(dtype):
    return tf.constant(BATCH.labels), tf.cast(HIDDEN, dtype), tf.cast(WEIGHTS, dtype)


def result_and_slope(use, labels, hidden, weights):
    """The result, and the gradient of the hidden states if it has one."""
    with tf.GradientTape() as tape:
        tape.watch(hidden)
        result = use(labels, hidden, weights)
    return result, tape.gradient(result, hidden, unconnected_gradients="zero")


@functools.cache
def expected(name):
    return result_and_slope(Case(name, "float64").use, *inputs("float64"))


def check(name, results, dtype="float32"):
    for one, other in zip(results, expected(name), strict=False):
        assert one.shape == other.shape
        error = np.linalg.norm(tf.cast(one, tf.float64) - tf.cast(other, tf.float64))
        assert error <= TOLERANCES[dtype] * np.linalg.norm(other)


def test_no_public_name_is_missing():
    names = {*ssl.__all__, *(f"compat.{name}" for name in compat.__all__)} - {"compat"}
    assert set(CASES) == names - EAGER_ONLY - TYPES
    assert {name for name in vars(ssl) if not name.startswith("_")} == set(ssl.__all__)


@pytest.mark.parametrize("name", REFERENCES)
def test_the_eager_result_is_that_of_numpy(name):
    assert_all_close([expected(name)[0]], [REFERENCES[name]()], 1e-6)


@pytest.mark.parametrize("name", CASES)
class TestEveryName:
    @pytest.mark.parametrize("dtype", TOLERANCES)
    def test_eager_in_each_float_type(self, name, dtype):
        assert np.abs(expected(name)[0]).sum() > 0
        check(name, result_and_slope(Case(name, dtype).use, *inputs(dtype)), dtype)

    @pytest.mark.parametrize("mode", ["graph", "xla"])
    def test_traced_with_unknown_shapes(self, name, mode):
        step = functools.partial(result_and_slope, Case(name, "float32").use)
        if mode == "xla" and name in NOT_COMPILED:
            with pytest.raises(NotImplementedError, match="XLA"):
                run(mode, step, *inputs("float32"))
        else:
            check(name, run(mode, step, *inputs("float32")))

    def test_saved_model(self, name, tmp_path):
        case, arguments = Case(name, "float32"), inputs("float32")
        signature = [tf.TensorSpec([None, None, *x.shape[2:]], x.dtype) for x in arguments]
        case.serve = tf.function(case.use, signature, autograph=False)
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(case, tmp_path, signatures={}, options=options)
        loaded = tf.saved_model.load(tmp_path)
        check(name, [loaded.serve(*arguments)])

    def test_on_each_replica_of_a_strategy(self, name):
        with mirrored().scope():
            case = Case(name, "float32")
        results = mirrored().run(result_and_slope, [case.use, *inputs("float32")])
        for local in mirrored().experimental_local_results(results):
            check(name, local)


def test_from_model_says_that_it_needs_eager_execution():
    with tf.Graph().as_default(), pytest.raises(RuntimeError, match="must be called eagerly"):
        Case("from_model", "float32")


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "from_model"])
def test_in_a_v1_graph_and_session(name):
    v1, values = tf.compat.v1, [x.numpy() for x in inputs("float32")]
    with tf.Graph().as_default(), v1.Session() as session:
        fed = [v1.placeholder(x.dtype, [None, None, *x.shape[2:]]) for x in values]
        results = result_and_slope(Case(name, "float32").use, *fed)
        session.run(v1.global_variables_initializer())
        results = session.run(results, dict(zip(fed, values, strict=True)))
    check(name, results)

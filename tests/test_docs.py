"""Runs the snippets of each page of the manual, and checks what the page says of their results."""

import pathlib
import re
import runpy
import sysconfig
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import sampled_seq_loss as seq
from tests import reference
from tests.support import mirrored

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (seq, seq.compat)
    for name in module.__all__
    if name != "compat"
}
CHECKS = {}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def checks(page):
    """Registers a function that gets the names that the snippets of `page` have defined.

    The checks of a page run in the order of this file.
    """

    def register(function):
        CHECKS.setdefault(page, []).append(function)
        return function

    return register


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def pick(values, ids):
    return np.take_along_axis(np.asarray(values), np.asarray(ids)[..., None], -1)[..., 0]


def dense_logits(hidden, table, bias=0.0):
    hidden, table, bias = (tf.convert_to_tensor(x).numpy() for x in (hidden, table, bias))
    return hidden @ table.T + bias


def cross_entropy(labels, logits):
    """The mean over the labels other than 0, which is padding throughout the manual."""
    return -pick(log_softmax(logits), labels)[np.asarray(labels) != 0].mean()


def ids_in(*tensors):
    return {int(value) for tensor in tensors for value in np.ravel(tensor)}


def draw_of(sampler, *inputs, **options):
    """The ids, label counts and counts that `sampler` gives to a loss with these arguments."""
    draws = []

    def recording(request):
        draws.append(sampler(request))
        return draws[-1]

    seq.sampled_softmax_loss(*inputs, sampler=recording, num_sampled=64, seed=[0, 1], **options)
    return [np.ravel(part) for part in draws[0]]


@checks("README.md")
def check_readme(page):
    assert_close(
        page.exact, cross_entropy(page.labels, dense_logits(page.hidden, page.table, page.bias))
    )
    for gradient in page.gradients:
        rows = ids_in(gradient.indices)
        assert len(rows) == len(gradient.indices) <= 4096 + 6
        assert rows >= ids_in(page.labels) - {0}

    expected = cross_entropy(page.labels[:, 1:], page.model(page.labels[:, :-1]))
    assert_close([page.exact_loss, np.log(page.perplexity)], expected)

    names = vars(page) | {"dense": lambda hidden: dense_logits(hidden, page.table, page.bias)}
    old_line, new_line = (line[2:] for line in blocks("README.md", "diff")[0].splitlines())
    exec(old_line, names)
    assert_close(names["loss"], page.exact)
    exec(new_line, names)
    assert_close(names["loss"], page.loss, 0.1)


@checks("docs/tutorial.md")
def check_tutorial(page):
    labels = np.concatenate([y for _, y in page.valid])
    labels = labels[(labels != page.PAD) & (labels != page.UNKNOWN)]
    counts = np.maximum(seq.count_labels(page.train, page.V, ignore_class=page.PAD), 0.5)
    unigram = np.exp(-np.log(counts[labels] / counts.sum()).mean())
    assert_close(page.before, unigram, 0.02)
    assert page.after < 0.7 * unigram

    few, many = page.report.rows
    assert many.hidden_cosine > max(few.hidden_cosine, 0.97)
    assert page.complete("def __init__(", 1) == "self"


@checks("docs/guides/switch-a-training-loop.md")
def check_padding_and_batches(page):
    """Comes first, because the next check trains the table further."""
    log_probs = pick(log_softmax(dense_logits(page.hidden, page.table)), page.labels)
    losses = np.where(page.labels != 0, -log_probs, 0)
    assert_close(page.by_shape, losses.sum() / 6)
    assert_close(page.by_class, losses)
    assert_close(page.by_length, losses.sum(1))
    shapes = sorted(
        (source.shape[:], labels.shape[:])
        for (source, _), labels in page.for_fit.as_numpy_iterator()
    )
    assert shapes == [((1, 12), (1, 11)), ((2, 4), (2, 3))]


@checks("docs/guides/switch-a-training-loop.md")
def check_switch_a_training_loop(page):
    assert_close(page.exact, cross_entropy(page.labels, page.logits))
    trained = dense_logits(page.decoder(page.ids)[:, :-1], page.table, page.bias)
    assert cross_entropy(page.labels, trained) < page.exact - 0.01
    changed = np.any(page.table.numpy() != page.dense.kernel.numpy().T, axis=1)
    assert 4096 <= changed.sum() < page.V

    traces = page.train_step.experimental_get_tracing_count()
    page.train_step(page.ids[:1, :3])
    assert page.train_step.experimental_get_tracing_count() == traces


@checks("docs/guides/train-your-own-model.md")
def check_train_your_own_model(page):
    plain, best = (keras.saving.load_model(f"{name}.keras") for name in ("plain", "best"))
    assert_close(
        [page.loss, np.log(page.perplexity)], cross_entropy(page.y, np.log(plain(page.x) + 1e-30))
    )
    assert page.accuracy == 1 and page.next_ids == [17, 17]
    assert_close(best(page.x), page.model(page.x), 1e-6)
    assert page.resumed.optimizer.iterations == 22 and type(page.resumed_model) is type(page.model)
    assert np.exp(page.fast.head.bias[2] - page.fast.head.bias[17]) == pytest.approx(2, 1e-4)


@checks("docs/guides/train-with-fit.md")
def check_train_with_fit(page):
    assert_close([page.loss, np.log(page.perplexity)], cross_entropy(page.y, page.logits))
    assert page.loss < np.log(page.V) - 1
    assert_close(page.accuracy, np.mean((page.logits.argmax(-1) == page.y)[page.y != 0]))

    page.new_head.build([None, page.H])
    assert np.exp(page.new_head.bias[2] - page.new_head.bias[17]) == pytest.approx(2, 1e-4)

    # The bias starts at zero, and moves only for the labels and the candidates.
    moved = ids_in(np.flatnonzero(page.translator.head.bias.numpy()))
    assert ids_in(page.lexicon[[5, 80, 64, 9]]) <= moved
    assert len(moved) < 2048

    assert_close(page.exact, cross_entropy(page.y, page.model(page.x)))
    # The labels are likely by now, so the objective before the step is near the exact loss.
    assert_close(page.sampled, page.loss, 0.01)
    assert page.exact < page.loss


@checks("docs/guides/replace-legacy-losses.md")
def check_replace_legacy_losses(page):
    exact = cross_entropy(page.targets[:, :3], page.logits)
    assert_close([page.same, page.same_sequence, page.same_class], exact)
    sampled = seq.sampled_softmax_loss(
        page.targets, page.hidden, page.table, ignore_class=0, seed=[0, 1]
    )
    assert_close([page.sampled, page.sampled_sequence], float(sampled))


@checks("docs/guides/replace-legacy-losses.md")
def check_mask_a_softmax(page):
    attention = np.zeros([2, 3, 5])
    attention[0, :, :3] = np.exp(log_softmax(page.scores[0, :, :3]))
    assert_close(page.attention, attention, 1e-6)

    logits = page.moves.numpy()
    first, second = log_softmax(logits[0, [0, 4, 8]]), log_softmax(logits[1, [2, 3]])
    assert_close(page.entropy, [-np.exp(row) @ row for row in (first, second)])
    assert_close(page.policy_loss, -(first[1] + second[0]) / 2)


@checks("docs/guides/replace-legacy-losses.md")
def check_train_with_ctc(page):
    labels = tf.ragged.constant([[1, 2, 2, 4], [3, 1]]).to_sparse()
    expected = tf.nn.ctc_loss(
        labels, page.frames, None, [20, 12], logits_time_major=False, blank_index=0
    )
    assert_close(page.costs, expected)
    assert_close(page.ctc, np.mean(expected))


@checks("docs/guides/tune-for-speed.md")
def check_tune_for_speed(page):
    exact = cross_entropy(page.labels, dense_logits(page.hidden, page.table))
    assert_close([page.guided, page.report.exact_loss], exact)

    counts = np.bincount(page.labels[page.labels != 0], minlength=page.V)
    np.testing.assert_array_equal(page.counts, counts)
    _, label_counts, _ = draw_of(page.sampler, page.labels, page.hidden, page.table)
    assert_close(label_counts[0] / label_counts[1], (counts[999] / counts[3]) ** 0.75)
    page.head(page.hidden)
    smoothed = np.maximum(counts, 0.5)
    for bias in (page.bias, page.head.bias):
        assert_close(np.exp(bias.numpy()) * smoothed.sum(), smoothed)

    assert [row.num_sampled for row in page.report.rows] == [64, 1024, 4096]
    for field in ("coverage", "hidden_cosine", "table_cosine"):
        small, medium, large = (getattr(row, field) for row in page.report.rows)
        assert small < medium < large, field


@checks("docs/guides/tune-for-speed.md")
def check_control_the_draw(page):
    labels = page.labels[page.labels != 0]
    np.testing.assert_array_equal(page.learner.counts, np.bincount(labels, minlength=page.V))
    in_batch, _, _ = draw_of(page.mixed, *page.inputs, ignore_class=0)
    assert ids_in(in_batch) > ids_in(labels)

    certain = ids_in(labels, page.likely)
    assert certain < ids_in(page.updated_rows)
    assert len(page.updated_rows) <= len(certain) + 64

    assert page.rows == slice(1, 2) and list(page.classes) == [12, 999]
    within_part = log_softmax(dense_logits(page.hidden[1, :3], page.table.numpy()[page.classes]))
    assert_close(page.part_loss, -pick(within_part, [1, 1, 0]).mean())

    again, other = (
        seq.sampled_softmax_loss(*page.inputs, sampler=page.mixed, seed=seed, **page.options)
        for seed in ([0, 1], [0, 2])
    )
    assert page.seeded == again and page.seeded != other


@checks("docs/guides/tune-for-speed.md")
def check_own_samplers(page):
    inputs = page.labels, page.hidden.numpy(), page.table.numpy()

    def expected(ids, label_counts, counts):
        draw = np.array(ids), np.reshape(label_counts, [2, 4]), np.array(counts)
        return reference.sampled(*inputs, 0.0, np.ones([2, 4]), draw).mean()

    assert_close(page.own, expected(*draw_of(page.with_replacement, *inputs)))
    assert_close(page.given, expected(*page.values))


@checks("docs/guides/change-logits-and-targets.md")
def check_change_logits_and_targets(page):
    labels, hidden, table = (x.numpy() for x in (page.labels, page.hidden, page.table))
    real = labels != 0

    def exact(**options):
        return reference.full(labels, hidden, table, 0.0, real, **options).sum() / real.sum()

    assert_close(page.cosine, exact(similarity="cosine", temperature=0.1))
    capped = 3 * np.tanh(dense_logits(hidden, table) / 3)
    assert_close(page.capped, cross_entropy(labels, capped))
    assert_close(page.without_seen, exact(exclude=page.seen.to_list()), 1e-6)
    assert page.without_seen < exact()
    assert_close(page.with_z, exact(z_loss=1e-4), 1e-6)
    assert_close(page.smoothed, exact(label_smoothing=0.1))
    assert_close(
        page.weighted, reference.full(labels, hidden, table, 0.0, labels).sum() / labels.sum()
    )

    first, second = log_softmax(dense_logits(hidden[:, 0], table))
    assert_close(page.tagged, -(first[[4, 90, 311]].mean() + second[12]) / 2)

    ids, label_counts, counts = draw_of(page.noise, labels, hidden, table, ignore_class=0)
    draw = ids, np.float32(label_counts[:, None]), np.float32(counts)
    nce = tf.nn.nce_loss(
        table, page.bias, labels[real][:, None], hidden[real], 64, page.V, sampled_values=draw
    )
    assert_close(page.nce, np.mean(nce))


@checks("docs/guides/update-only-sampled-rows.md")
def check_update_only_sampled_rows(page):
    assert len(ids_in(page.merged[0].indices)) == len(page.merged[0].indices)
    # Each of the page's three steps raises a label's bias by the learning rate.
    assert_close(page.bias.numpy()[[17, 4, 2]] / 1e-3, 3, 0.02)

    # With momentum or a dense weight decay, rows outside this step's draw would move too.
    before = page.embed.embeddings.numpy()
    page.step(page.x, page.y)
    assert 1000 < np.any(page.embed.embeddings.numpy() != before, axis=1).sum() <= 1024 + 4


@checks("docs/guides/compile-with-xla.md")
def check_compile_with_xla(page):
    assert np.isfinite(page.losses).all()
    assert page.optimizer.iterations.numpy() == len(page.losses)
    too_many_tokens = np.ones_like(page.batches[0])
    assert np.isnan(page.step(too_many_tokens))
    assert page.step.experimental_get_tracing_count() == len({x.shape for x in page.batches}) == 2


@checks("docs/guides/train-on-several-devices.md")
def check_train_on_several_devices(page):
    assert page.strategy.num_replicas_in_sync == 2
    assert page.model.optimizer.iterations.numpy() == 2
    # The model has barely moved. Without `normalizer`, the two means would add up to twice this.
    assert_close(page.loss, np.log(256 + 1), 0.02)
    assert_close(page.history.history["loss"][0], np.log(page.V), 0.02)


@checks("docs/guides/use-soft-targets.md")
def check_use_soft_targets(page):
    assert sorted(page.history) == ["divergence", "loss"]
    real, own = page.y != 0, log_softmax(dense_logits(page.hidden, page.table))
    other = log_softmax(dense_logits(page.states, page.big))

    def kl(one, other):
        return np.sum(np.exp(one) * (one - other), -1)[real].mean()

    assert_close([page.exact, page.sampled, page.reverse], [*[kl(other, own)] * 2, kl(own, other)])
    best = log_softmax(np.where(other >= np.sort(other)[..., -8, None], other, -1e9))
    assert_close(page.from_stored, kl(best, own))
    chosen, rejected = np.sum(pick(own - other, page.y) * real, 1)
    assert_close(page.preference, np.logaddexp(0, 0.1 * (rejected - chosen)))
    gains = [[1], [-1]] * pick(own, page.y) - 0.01 * np.sum(np.exp(own) * own, -1)
    assert_close(page.policy, -gains[real].mean())


@checks("docs/guides/evaluate-and-rank.md")
def check_evaluate_and_rank(page):
    logits, real = dense_logits(page.hidden, page.table), page.labels.numpy() != 0
    assert_close(np.log(page.perplexity), cross_entropy(page.labels, logits))
    assert_close(page.sentence_scores, (pick(log_softmax(logits), page.labels) * real).sum(1))

    for row, seen in enumerate(page.seen.to_list()):
        logits[row, :, seen] = -np.inf
    np.testing.assert_array_equal(page.best_ids, np.argsort(-logits[:, 0])[:, :10])
    ranks = 1 + np.sum(logits > pick(logits, page.labels)[..., None], -1)[real]
    hits = ranks <= 100
    assert_close(page.recall, hits.mean())
    assert_close(page.ndcg, np.mean(hits / np.log2(1 + ranks)))
    assert_close(page.mrr, np.mean(1 / ranks))

    logits = page.head(page.hidden).numpy()
    assert_close(page.head_log_probs, pick(log_softmax(logits), page.labels) * real)
    for row, seen in enumerate(page.seen.to_list()):
        logits[row, :, seen] = -np.inf
    np.testing.assert_array_equal(page.best.indices, np.argsort(-logits[:, 0])[:, :10])
    ranks = 1 + np.sum(logits > pick(logits, page.labels)[..., None], -1)
    np.testing.assert_array_equal(page.head_ranks, np.where(real, ranks, np.inf))


@checks("docs/guides/recommend-next-items.md")
def check_recommend_next_items(page):
    logits = page.model(page.histories).numpy()[:, -1]
    np.put_along_axis(logits, page.histories, -np.inf, 1)
    ranks = 1 + np.sum(logits > pick(logits, page.test_items)[:, None], 1)
    assert_close(page.scores["mrr"], np.mean(1 / ranks))
    assert page.scores["recall_at_10"] > 0.9
    assert 20 in page.best_ids[0] and 241 in page.best_ids[1] and 19 not in page.best_ids[0]

    exact = np.argsort(-logits)[:, :10]
    shared = [len({*one} & {*other}) for one, other in zip(page.approximate, exact, strict=True)]
    assert np.mean(shared) > 8
    page.index.nprobe = 8  # All of its lists, so the search is exact.
    queries = page.with_column(page.states, np.ones(len(page.states)))
    scores, ids = page.index.search(queries, 5)
    assert_close(scores, np.take_along_axis(page.head(page.states).numpy(), ids, 1))

    assert page.bigger.optimizer.iterations == page.model.optimizer.iterations + 1
    # Each new item is ranked highest after a history of its own brand.
    new_logits = page.with_new_items(np.array([[72, 73, 74], [312, 313, 314]]))[:, -1, -2:]
    assert np.argmax(new_logits, 1).tolist() == [0, 1]


@checks("docs/guides/generate-sequences.md")
def check_generate_sequences(page):
    def logits_along(ids):
        state, logits = page.state, []
        for previous in [page.start_ids, *tf.unstack(ids[:, :-1], axis=1)]:
            hidden, state = page.step(tf.maximum(previous, 0), state)
            logits.append(dense_logits(hidden, page.table))
        return np.stack(logits, 1)

    def assert_greedy(result, allowed):
        best = np.where(allowed, logits_along(result.ids), -np.inf).argmax(-1)
        real = tf.sequence_mask(result.lengths, 10)
        np.testing.assert_array_equal(result.ids, np.where(real, best, -1))
        assert np.all((result.lengths == 10) | (pick(result.ids, result.lengths - 1) == 2))

    assert_greedy(page.greedy, True)
    np.testing.assert_array_equal(page.sentences.to_tensor(-1, shape=[2, 10]), page.greedy.ids)

    last = pick(page.bounded.ids, page.bounded.lengths - 1)
    assert page.bounded.ids.shape == (2, 9) and np.all(page.bounded.lengths >= 3)
    np.testing.assert_array_equal(page.bounded.finished, np.isin(last, [2, 3]))
    assert np.all(page.bounded.finished | (page.bounded.lengths == [4, 9]))

    logits = logits_along(page.drawn.ids)
    better = np.sum(logits > pick(logits, page.drawn.ids)[..., None], -1)
    assert 0 < better.max() < 40

    log_probs = pick(log_softmax(logits_along(page.beam.ids)), page.beam.ids)
    assert_close(page.beam.scores, np.sum(log_probs, 1, where=page.beam.ids.numpy() >= 0))
    assert len({tuple(ids) for ids in page.beam.beam_ids[0].numpy()}) == 4

    earlier = np.c_[page.start_ids, page.playlist.ids[:, :-1]]
    assert_greedy(page.playlist, np.cumsum(tf.one_hot(earlier, page.V), axis=1) == 0)

    listed = [np.isin(range(page.V), [*range(100), *ids_in(row)]) for row in page.shortlist]
    assert_greedy(page.short, np.array(listed)[:, None])


@checks("docs/guides/generate-sequences.md")
def check_decode_a_transformer(page):
    for result in (page.fast, page.compiled):
        np.testing.assert_array_equal(result.beam_ids, page.slow.beam_ids)
        assert_close(result.beam_scores, page.slow.beam_scores)
    ids = page.slow.ids.numpy()
    prefixes = tf.constant(np.c_[page.starts, np.maximum(ids[:, :-1], 0)])
    logits = page.model([page.sources, prefixes]).numpy()
    logits[..., [0, page.START]] = -np.inf
    assert_close(page.slow.scores, np.sum(pick(log_softmax(logits), ids), 1, where=ids >= 0))


@checks("docs/guides/save-and-serve.md")
def check_save_and_serve(page):
    logits, hidden = page.model(page.x), page.model(page.x, logits=False)
    assert_close(page.served_logits, logits[:, :2], 1e-6)
    assert_close(page.dense(hidden), logits, 1e-6)
    assert_close(page.untied(hidden), logits, 1e-6)
    assert_close(keras.saving.load_model("plain.keras")(page.x), logits, 1e-6)

    for model in (page.model, page.restored):
        model.fit(page.x, page.y, verbose=0)
    assert np.abs(page.model(page.x) - logits).max() > 1e-3
    assert_close(page.restored(page.x), page.model(page.x), 1e-6)


@checks("docs/guides/handle-errors.md")
def check_handle_errors(page):
    assert blocks("docs/guides/handle-errors.md", "output")[0].strip() in page.printed
    np.testing.assert_allclose(page.losses, [[np.log(1000), np.nan, np.log(1000)]], rtol=1e-5)


@checks("docs/guides/handle-errors.md")
def check_find_a_nan(page):
    assert blocks("docs/guides/handle-errors.md", "output")[1].strip() in page.printed
    assert page.model.optimizer.iterations.numpy() == 0
    assert np.isfinite(page.loss)

    damaged = page.table.numpy()
    damaged[7] = np.nan
    page.table.assign(damaged)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"`hidden`.* row 0, time step 1"):
        page.train_step(page.x, page.y)
    np.testing.assert_array_equal(page.table.numpy(), damaged)


def use_a_small_standard_library(folder, monkeypatch):
    """Gives the tutorial every eighth file, which makes its epoch short."""
    folder.mkdir()
    for path in sorted(pathlib.Path(sysconfig.get_path("stdlib")).glob("*.py"))[::8]:
        (folder / path.name).write_bytes(path.read_bytes())
    paths = sysconfig.get_paths() | {"stdlib": str(folder)}
    monkeypatch.setattr(sysconfig, "get_path", lambda name, *_, **__: paths[name])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_snippets_of_a_page_do_what_it_says(page, tmp_path, monkeypatch, capsys):
    assert page in CHECKS, "A page with snippets needs a function here that checks their results."
    monkeypatch.chdir(tmp_path)
    if page == "docs/tutorial.md":
        use_a_small_standard_library(tmp_path / "library", monkeypatch)
    # A process has room for one strategy; see `mirrored`.
    strategy = mirrored()
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda: strategy)
    keras.utils.set_random_seed(0)

    # AutoGraph needs the source in a file.
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    names = runpy.run_path(str(script))
    results = types.SimpleNamespace(**names, printed=capsys.readouterr().out)
    for check in CHECKS[page]:
        check(results)


def test_every_check_has_snippets():
    assert [page for page in CHECKS if not blocks(page, "python")] == []


@pytest.mark.parametrize("path", PUBLIC)
def test_every_public_name_is_documented(path):
    def text_under(folder):
        return "\n".join(text for page, text in PAGES.items() if page.startswith(folder))

    assert text_under("docs/reference/").splitlines().count(f"::: {path}") == 1
    assert re.search(rf"(`|seq\.|compat\.){path.split('.')[-1]}\b", text_under("docs/guides/"))
    assert ">>>" in PUBLIC[path].__doc__


def test_the_links_of_the_readme_lead_to_files():
    """`make docs` checks the links of all other pages."""
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES["README.md"])
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []

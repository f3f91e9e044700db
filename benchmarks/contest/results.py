"""The outcome of a contest, as a table and as a plot. The first run is the baseline."""

from collections.abc import Mapping, Sequence

import matplotlib.figure
import numpy as np

from contest.methods import DIAGNOSED, PLOTTED
from contest.run import Run


def show(runs: Sequence[Run]) -> None:
    """Prints each run's result, and when it reached the best full softmax's perplexity."""
    baseline = runs[0].curve[-1][1]
    full = [run for run in runs if run.method.is_full] or runs
    seconds, goal = min((run.curve[-1] for run in full), key=lambda point: point[1])
    print(f"{'':32}{'perplexity':>11}{'gap':>8}{'ms a step':>11}{'seconds':>9}  to the best full")
    for run in runs:
        spent, perplexity = run.curve[-1]
        point = next((i for i, (_, value) in enumerate(run.curve) if value <= goal), None)
        reached = "never"
        if point is not None:
            time, share = run.curve[point][0], (point + 1) / len(run.curve)
            reached = f"{share:.0%} of its steps, {time:.0f} s, {seconds / time:.1f}x"
        print(
            f"{run.method.title:32}{perplexity:11.3f}{perplexity / baseline - 1:+8.2%}"
            f"{run.seconds / run.steps * 1000:11.1f}{spent:9.0f}  {reached}",
            flush=True,
        )
    for run in runs:
        if run.method in DIAGNOSED:
            print(f"\n{run.method.title}, at the end:\n{run.sampling_report()}", flush=True)


def show_means(by_seed: Sequence[Sequence[Run]]) -> None:
    """Prints each method's mean perplexity over the seeds, and its gap to the first method's."""
    means = np.mean([[run.curve[-1][1] for run in runs] for runs in by_seed], 0)
    for run, mean in zip(by_seed[0], means, strict=True):
        print(f"{run.method.title:32}{mean:11.3f}{mean / means[0] - 1:+8.2%}")


def plot(results: Mapping[str, Sequence[Run]], path: str) -> None:
    """Draws perplexity against time, with a panel for each contest."""
    figure = matplotlib.figure.Figure((5.2 * len(results), 4.2), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (title, runs) in zip(panels, results.items(), strict=True):
        for run in runs:
            if run.method in PLOTTED:
                color = f"C{PLOTTED.index(run.method)}"
                axes.plot(*zip(*run.curve, strict=True), ".-", color=color, label=run.method.title)
        goal = runs[0].curve[-1][1]
        axes.axhline(goal, color="C0", linestyle=":", linewidth=1)
        axes.set(
            title=title, xscale="log", xlabel="Seconds of training", ylim=(goal * 0.85, goal * 1.9)
        )
        axes.set_ylabel("Exact validation perplexity")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})

import io
from dataclasses import replace

import fastexit as fx
import pytest
import torch
from fastexit import policies as p
from fastexit.evaluation import plot_exits, plot_rounds, plot_tradeoff

from tests.evaluation.rows import hard_rows

Figure = pytest.importorskip("matplotlib.figure").Figure


def test_the_plots_show_the_figures_and_keep_names_as_text():
    rows, name = hard_rows(3000), r"_mine $\nosuchcommand$"
    report = replace(fx.evaluate(p.CdfThreshold(0.5), rows), policy=name)
    curve, figure = fx.sweep(p.CdfThreshold, rows), Figure()
    by_round, exits, tradeoff = figure.subplots(3)

    depths, oracle, point = plot_rounds(report, ax=by_round).lines[:3]
    assert oracle.get_ydata()[0] == report.oracle_accuracy
    assert tuple(depths.get_ydata()) == report.round_accuracy
    assert point.get_xydata().tolist() == [[report.mean_rounds, report.accuracy]]
    assert tuple(bar.get_height() for bar in plot_exits(report, ax=exits).patches) == (
        report.exit_histogram
    )
    drawn = plot_tradeoff([curve, report], ax=tradeoff).lines[1].get_xydata().tolist()
    points = list(zip(curve.mean_rounds.tolist(), curve.accuracy.tolist(), strict=True))
    assert len(drawn) < len(points) and set(map(tuple, drawn)) <= set(points)
    assert (tuple(drawn[0]), tuple(drawn[-1])) == (points[-1], points[0])

    figure.savefig(io.BytesIO())
    assert all(name in ax.get_legend().get_texts()[-1].get_text() for ax in figure.axes)


def test_one_plot_has_one_oracle():
    report = fx.evaluate(p.Act(), hard_rows(30))
    with pytest.raises(ValueError, match="no bound for the other"):
        plot_tradeoff([report, replace(report, cache_rule="skip")])
    with pytest.raises(ValueError, match="same rows"):
        plot_tradeoff([report, fx.sweep(p.Act, hard_rows(31))])


def test_losses_and_rounds_that_never_ran():
    rows = replace(hard_rows(50), loss=torch.rand(50, 5))
    curve, report = fx.sweep(p.Act, rows), fx.evaluate(p.Act(), rows)
    cut = fx.evaluate(p.FixedDepth(2), replace(rows, correct=None, rounds_run=2))
    by_round, partial, tradeoff = Figure().subplots(3)

    depths, oracle, _ = plot_rounds(report, metric="loss", ax=by_round).lines[:3]
    assert (tuple(depths.get_ydata()), oracle.get_ydata()[0]) == (
        report.round_loss,
        report.oracle_loss,
    )
    depths, point = plot_rounds(cut, ax=partial).lines[:2]
    assert torch.tensor(depths.get_ydata()).isnan().tolist() == [False] * 2 + [True] * 3
    assert point.get_xydata().tolist() == [[2, cut.loss]] and partial.get_ylabel() == "loss"
    drawn = plot_tradeoff([curve, report, cut], metric="loss", ax=tradeoff).lines[1]
    assert list(drawn.get_ydata()) == curve.loss.flip(0).tolist()
    tradeoff.figure.savefig(io.BytesIO())
    with pytest.raises(ValueError, match="needs rows with correct="):
        plot_tradeoff([curve, cut])

"""Measuring stopping rules: the only layer that sees correctness labels."""

from fastexit.evaluation.calibration import calibrate
from fastexit.evaluation.curves import Sweep, sweep
from fastexit.evaluation.plots import plot_exits, plot_rounds, plot_tradeoff
from fastexit.evaluation.recording import Recording, record
from fastexit.evaluation.reports import Comparison, Report
from fastexit.evaluation.scoring import compare, evaluate

__all__ = [
    "Comparison",
    "Recording",
    "Report",
    "Sweep",
    "calibrate",
    "compare",
    "evaluate",
    "plot_exits",
    "plot_rounds",
    "plot_tradeoff",
    "record",
    "sweep",
]

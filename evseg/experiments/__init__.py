"""Experiments: sweeps of training runs, and their result tables and plots."""

from evseg.experiments.runner import run_experiment

__all__ = ["run_experiment"]

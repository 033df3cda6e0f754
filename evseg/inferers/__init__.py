"""Strategies for running a network over an image."""

from evseg.inferers.sliding_window import FlipSlidingWindowInferer
from evseg.inferers.whole_slide import WholeSlideInferer

__all__ = ["FlipSlidingWindowInferer", "WholeSlideInferer"]

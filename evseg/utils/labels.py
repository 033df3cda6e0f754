"""Label values other than class indices."""

IGNORE_INDEX = -1
"""The label of pixels that are excluded from every loss and metric."""

"""The Muon optimizer (Jordan et al., 2024) for convolution kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 3
_MIN_NORM = 1e-12
_MIN_OUTPUT_CHANNELS = 8
"""A narrower convolution computes logits, whose updates should not all have the same size."""
_LEARNING_RATE_FACTOR = 8
"""Of the orthogonalized update, so that one learning rate suits both Muon and AdamW."""


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, whose singular values are near 1 unless they were very small."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(_MIN_NORM)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class Muon(torch.optim.AdamW):
    """Updates convolution kernels with their orthogonalized Nesterov momentum, and other parameters with AdamW.

    It accepts the arguments of ``AdamW``, and its momentum is ``betas[0]``. ``torch.optim.Muon`` accepts only 2D
    parameters, and computes in bfloat16, which most CPUs emulate slowly. A parameter group with
    ``"orthogonalize": False`` uses AdamW alone.
    """

    def _update_kernel(self, kernel: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> None:
        state = self.state[kernel]
        if not state:  # AdamW.load_state_dict requires a step
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(kernel))
        momentum = group["betas"][0]
        state["exp_avg"].lerp_(gradient, 1 - momentum)
        direction = orthogonalize_matrix(gradient.lerp(state["exp_avg"], momentum).flatten(1))
        step_size = _LEARNING_RATE_FACTOR * group["lr"]
        kernel.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction.reshape_as(kernel), alpha=step_size)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        gradients = {}
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    is_kernel = parameter.ndim > 2 and len(parameter) >= _MIN_OUTPUT_CHANNELS
                    if is_kernel and parameter.grad is not None and group.get("orthogonalize", True):
                        self._update_kernel(parameter, parameter.grad, group)
                        gradients[parameter] = parameter.grad
                        parameter.grad = None  # AdamW skips a parameter without a gradient
        super().step()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        return loss

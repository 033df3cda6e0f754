"""Initial weights: a pretrained encoder, or another trained bundle."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from evseg.bundle.load import WEIGHTS_PATH, get_stored_path
from evseg.networks import ConvNeXtUNet
from evseg.utils.device import move_to_device
from evseg.utils.errors import UserError
from evseg.utils.files import read_tensors
from evseg.utils.logging import logger

_MIN_MATCHING_FRACTION = 0.5
_STEM_KEYS = ("conv1.weight", "stem.0.weight")


class _FineTuningRecipe(NamedTuple):
    """
    Attributes:
        source: the Hugging Face model id that ``pretrained="auto"`` selects.
        frozen_layers: the encoder's submodules that are not trained by default.
        learning_rate_factor: the encoder's learning rate, as a fraction of that of the other layers.
    """

    source: str
    frozen_layers: tuple[str, ...]
    learning_rate_factor: float


def _get_recipe(network: nn.Module) -> _FineTuningRecipe:
    if isinstance(network, ConvNeXtUNet):
        return _FineTuningRecipe("timm/convnext_pico.d1_in1k", ("stem", "stages.0"), 0.15)
    return _FineTuningRecipe("timm/resnet18.a1_in1k", ("conv1", "bn1"), 1.0)


def _accepts_weights(network: nn.Module, pretrained: str | Path) -> bool:
    """``auto`` has weights only for the ConvNeXt and for an encoder with a ResNet's layers."""
    encoder = getattr(network, "encoder", None)
    has_known_encoder = isinstance(network, ConvNeXtUNet) or hasattr(encoder, "layer4")
    return has_known_encoder if pretrained == "auto" else encoder is not None


def _read_pretrained_weights(source: str) -> dict[str, Tensor]:
    if not Path(source).is_file():
        from huggingface_hub import hf_hub_download

        try:
            source = hf_hub_download(source, "model.safetensors")
        except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
            raise UserError(
                f"pretrained={source!r} is neither an existing file nor a downloadable Hugging Face model id "
                f"({type(error).__name__}). Use a weights file, or --pretrained '' to train from scratch."
            ) from error
    return load_file(source) if source.endswith(".safetensors") else read_tensors(Path(source))


def load_pretrained_encoder(encoder: nn.Module, source: str) -> None:
    """Load a Hugging Face model id such as ``timm/resnet18.a1_in1k``, or a safetensors or torch file."""
    weights = _read_pretrained_weights(source)
    expected = {key: value for key, value in encoder.state_dict().items() if not key.endswith("num_batches_tracked")}
    for key in expected.keys() & weights.keys():
        if key in _STEM_KEYS and expected[key].shape[1] == 1:
            weights[key] = weights[key].float().sum(1, keepdim=True)  # as if gray were repeated three times
        elif expected[key].shape == (*weights[key].shape, 1, 1):
            weights[key] = weights[key][..., None, None]  # a linear layer as a pointwise convolution
    mismatched = [key for key, value in expected.items() if key not in weights or weights[key].shape != value.shape]
    if mismatched:
        raise UserError(
            f"pretrained={source!r} does not match the encoder: {len(mismatched)} tensors differ, starting with "
            f"{mismatched[0]}. Use weights of the same architecture, select theirs with --plan::architecture, "
            "or use --pretrained '' to train from scratch."
        )
    encoder.load_state_dict({key: weights[key] for key in expected}, strict=False)


def read_matching_weights(network: nn.Module, bundle_root: Path | str) -> dict[str, Tensor]:
    """Return each tensor of a trained bundle whose name and shape match, so that classes and channels may differ.

    An output layer that gains or loses its last channel, such as the core logit, keeps the weights of the others.
    """
    state = network.state_dict()
    weights = read_tensors(get_stored_path(bundle_root, WEIGHTS_PATH))
    matching = {key: value for key, value in weights.items() if key in state and value.shape == state[key].shape}
    matching_count = sum(value.numel() for value in matching.values())
    matching_fraction = matching_count / sum(value.numel() for value in state.values())
    if matching_fraction < _MIN_MATCHING_FRACTION:
        raise UserError(
            f"start_from: {bundle_root} has a different network, which provides {matching_fraction:.0%} of the "
            f"weights of this {type(network).__name__}. "
            "Use the same network_def, preset, plan::architecture and plan::strides."
        )
    for key in state.keys() & weights.keys() - matching.keys():
        stored, initial = weights[key], state[key]
        if stored.shape[1:] == initial.shape[1:] and abs(len(stored) - len(initial)) == 1:
            matching[key] = torch.cat([stored.to(initial), initial[len(stored) :]])[: len(initial)]
    if missing_keys := sorted(state.keys() - matching.keys()):
        logger.info("start_from: no weights for %d tensors, starting with %s.", len(missing_keys), missing_keys[0])
    return matching


def initialize_network(
    network: nn.Module,
    *,
    device: torch.device | str,
    pretrained: str | Path | None = None,
    frozen_layers: Sequence[str] | None = (),
    start_from: Path | str | None = None,
) -> nn.Module:
    """Return ``network`` with its initial weights, on ``device``.

    Args:
        network: a network with random weights.
        device: the training device.
        pretrained: weights for ``network.encoder``, if the network has one; see :func:`load_pretrained_encoder`.
            ``auto`` selects the ImageNet weights of the network's architecture.
        frozen_layers: submodules of a pretrained encoder that are not trained. None selects its first layers.
        start_from: a trained bundle whose weights are loaded last. If it has the whole encoder, ``pretrained`` is
            not read, so no download is needed.
    """
    parent_weights = read_matching_weights(network, start_from) if start_from else {}
    if pretrained and _accepts_weights(network, pretrained):
        encoder = network.get_submodule("encoder")
        recipe = _get_recipe(network)
        if not encoder.state_dict(prefix="encoder.").keys() <= parent_weights.keys():
            load_pretrained_encoder(encoder, recipe.source if pretrained == "auto" else str(pretrained))
        layers = dict(encoder.named_modules())
        top_names = ", ".join(name for name, _ in encoder.named_children())
        for name in recipe.frozen_layers if frozen_layers is None else frozen_layers:
            if name not in layers:
                raise UserError(f"frozen_layers: the encoder has no layer {name!r}. It has {top_names}.")
            layers[name].requires_grad_(False)
    if parent_weights:
        network.load_state_dict(parent_weights, strict=False)
    return move_to_device(network, device)


def group_parameters(
    network: nn.Module, *, learning_rate: float, pretrained: str | Path | None
) -> list[dict[str, Any]]:
    """Return the optimizer's parameter groups. A ``pretrained`` ConvNeXt gets a fraction of ``learning_rate``.

    :class:`evseg.engines.Muon` orthogonalizes the updates of that network's decoder alone.
    """
    factor = _get_recipe(network).learning_rate_factor
    if not pretrained or factor == 1:
        return [{"params": list(network.parameters()), "orthogonalize": False}]
    encoder = network.get_submodule("encoder")
    others = [parameter for name, parameter in network.named_parameters() if not name.startswith("encoder.")]
    encoder_group = {"params": list(encoder.parameters()), "lr": factor * learning_rate, "orthogonalize": False}
    return [{"params": others}, encoder_group]

"""Plans the input channels and the normalization of each."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from evseg.data.statistics import CaseStatistics
from evseg.plan import IMAGENET_MEAN, IMAGENET_STD, Decision, Normalization
from evseg.transforms.channels import MIN_COLOR_IMAGE_FRACTION, infer_white_level
from evseg.utils.errors import UserError, check_choice

_DECLARED_NORMALIZATIONS = {
    r"(.*[^a-z])?(ct|cta|cect|ncct|hu)([^a-z].*)?": "ct",
    r"nonorm|no_?normali[sz]ation": "none",
    r"rescale_to_0_1": "minmax",
    r"rgb_to_0_1|rgb|r|g|b|red|green|blue": "rgb",
    r"zscore": "mri",
}
"""By case-folded channel name. As in nnU-Net, a channel with any other name is standardized in each case."""
_MIN_COLOR_CASE_FRACTION = 0.1
_AIR_RANGE = (-1150, -800)
_LUNG_TO_FAT_RANGE = (-650, -300)
_MIN_AIR_FRACTION = 0.005
_CT_PERCENTILES = (0.5, 99.5)


def _plan_channels(cases: Sequence[CaseStatistics], overrides: Mapping[str, Any], is_declared: bool) -> Decision:
    channels = max(case.channels for case in cases)
    if len(cases[0].shape) > 2 or channels not in (1, 3):
        return Decision({"channels": channels}, "as in the files")
    color_count = sum(case.color_fraction > 0 for case in cases)
    is_color = color_count >= max(2, _MIN_COLOR_CASE_FRACTION * len(cases))
    reason = f"guessed: {color_count} of {len(cases)} images contain color"
    if is_declared and channels == 3:
        is_color, reason = True, "dataset.json declares 3 channels"
    channels = overrides.get("channels", 3 if is_color or overrides.get("intensity") == "rgb" else 1)
    if channels == 1 and any(case.color_fraction >= MIN_COLOR_IMAGE_FRACTION for case in cases):
        return Decision({"channels": 1, "grayscale": True}, f"{reason}; color is converted to gray")
    return Decision({"channels": channels}, reason)


def _select_channel(sample: NDArray[Any], index: int) -> NDArray[np.float64]:
    """A grayscale image has one channel, which is repeated in a color dataset."""
    return sample[min(index, len(sample) - 1)].astype(float)


def _has_air(values: NDArray[Any]) -> bool:
    """CT has a peak near -1000 HU and at most a padding value below it. MR phase is spread over the whole range."""
    air_count = np.count_nonzero(values < _AIR_RANGE[1])
    below_air_count = np.count_nonzero((values < _AIR_RANGE[0]) & (values > values.min()))
    above_air_count = np.count_nonzero((values > _LUNG_TO_FAT_RANGE[0]) & (values < _LUNG_TO_FAT_RANGE[1]))
    return bool(air_count > np.max([_MIN_AIR_FRACTION * len(values), 4 * below_air_count, 1.5 * above_air_count]))


def _guess_normalization(cases: Sequence[CaseStatistics], index: int, channels: int) -> tuple[str, str]:
    if 2 * sum(case.is_dicom_ct and not case.color_fraction for case in cases) > len(cases):
        return "ct", "the DICOM modality is CT"
    air_count = sum(_has_air(_select_channel(case.intensities, index)) for case in cases)
    if 2 * air_count > len(cases):
        return "ct", f"{air_count} of {len(cases)} images contain air at -1000 HU"
    if len(cases[0].shape) == 2 and channels == 3:
        return "rgb", "the images are in color"
    if 2 * sum(case.is_camera_image and case.pixel_range.dtype == np.uint16 for case in cases) > len(cases):
        return "fixed", "brightness may be the signal in 16-bit images"
    return "mri", f"{air_count} of {len(cases)} images contain air at -1000 HU, so this is not CT"


def _parse_channel_name(name: str) -> str | None:
    folded = name.strip().casefold()
    return next((scheme for pattern, scheme in _DECLARED_NORMALIZATIONS.items() if re.fullmatch(pattern, folded)), None)


def _select_normalizations(
    cases: Sequence[CaseStatistics], channels: int, channel_names: Sequence[str], requested: Any
) -> tuple[list[str], str]:
    if requested is not None:
        schemes = requested if isinstance(requested, list) else [requested] * channels
        for scheme in schemes:
            check_choice("plan::intensity", scheme, get_args(Normalization))
        return schemes, "--plan::intensity"
    guesses, reasons = zip(*(_guess_normalization(cases, index, channels) for index in range(channels)), strict=True)
    declared = [_parse_channel_name(name) for name in channel_names]
    if not declared or (set(declared) <= {None, "rgb"} and len(declared) != channels):
        return list(guesses), f"guessed: {'; '.join(dict.fromkeys(reasons))}"
    if len(set(declared)) == 1:
        declared = declared[:1] * channels
    if len(declared) != channels:
        raise UserError(
            f"dataset.json: declares the channels {', '.join(channel_names)}, but the images have {channels}. "
            "Correct channel_names, or specify --plan::intensity."
        )
    is_rgb = set(guesses) == {"rgb"} and all(len(case.case.images) == 1 for case in cases)
    if set(declared) == {"rgb"} or (is_rgb and set(declared) <= {None, "rgb"}):
        schemes = ["rgb" if set(guesses) == {"rgb"} else "fixed"] * channels
    else:
        defaults = ["fixed" if guess == "fixed" else "mri" for guess in guesses]
        schemes = [
            scheme if scheme and scheme != "rgb" else default
            for scheme, default in zip(declared, defaults, strict=True)
        ]
    return schemes, f"dataset.json declares {', '.join(channel_names)}"


def _fit_channel(
    cases: Sequence[CaseStatistics], index: int, scheme: str, white_level: float | None, ignore: int | None
) -> tuple[float, float, list[float] | None]:
    """Return a channel's ``mean``, ``std`` and ``clip``."""
    if scheme == "rgb":
        return IMAGENET_MEAN[index % 3], IMAGENET_STD[index % 3], None
    if scheme not in ("ct", "fixed"):
        return 0.0, 1.0, None
    samples = [_select_channel(case.intensities, index) for case in cases]
    if scheme == "fixed":
        levels = [case.pixel_range.get_white_level(white_level) if len(case.shape) == 2 else 1 for case in cases]
        values = np.concatenate([sample / level for sample, level in zip(samples, levels, strict=True)])
        return float(values.mean()), float(values.std()) or 1.0, None
    values = np.concatenate(
        [_select_channel(case.foreground_intensities, index)[case.foreground_values != ignore] for case in cases]
    )
    if len(values) == 0 or np.ptp(np.percentile(values, _CT_PERCENTILES)) == 0:  # the clip would erase the image
        values = np.concatenate([values, *samples])
    clip = np.percentile(values, _CT_PERCENTILES).tolist()
    values = values.clip(*clip)
    return float(values.mean()), max(float(values.std()), 1.0), clip


def plan_normalization(
    cases: Sequence[CaseStatistics], channel_names: Sequence[str], ignore: int | None, overrides: Mapping[str, Any]
) -> list[Decision]:
    """Return the plan's channels and intensity fields.

    Args:
        cases: the training cases.
        channel_names: from ``dataset.json``.
        ignore: the mask value that is not foreground.
        overrides: the plan fields that the user has specified.
    """
    is_declared = len(channel_names) == 3 and set(map(_parse_channel_name, channel_names)) != {"rgb"}
    channel_decision = _plan_channels(cases, overrides, is_declared)
    channels = channel_decision.fields["channels"]
    schemes, reason = _select_normalizations(cases, channels, channel_names, overrides.get("intensity"))
    decisions = [channel_decision, Decision({"intensity": schemes[0] if len(set(schemes)) == 1 else schemes}, reason)]
    white_level = None
    if len(cases[0].shape) == 2 and {"rgb", "fixed"} & set(schemes):
        white_level = overrides.get("white_level", infer_white_level([case.pixel_range for case in cases]))
    if white_level is not None:
        decisions.append(Decision({"white_level": white_level}, "guessed: the range of the training images"))
    fits = [_fit_channel(cases, index, scheme, white_level, ignore) for index, scheme in enumerate(schemes)]
    mean, std, clips = map(list, zip(*fits, strict=True))
    clip = clips[0] if channels == 1 or not any(clips) else clips
    return [*decisions, Decision({"mean": mean, "std": std, "clip": clip})]

"""The presets, which size the network, the patch, the batch and the run length to a class of hardware."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The limits within which the planner decides. A stored model depends only on its resolved plan and network.

    Attributes:
        min_image_size: 2D images of one pixel size are not downscaled below this shorter side.
        field_of_view_size: the ``image_size`` and the patch side for images of one field of view.
        max_patch_side: by the number of spatial dimensions. A patch has at most the pixels of such a square or cube.
        max_slice_side: the same for a patch of one slice of a volume.
        batch_pixels: the batch size is the number of patches that fit into this many pixels.
        min_steps_per_epoch: epochs are longer only if validation would otherwise take much of the time.
        step_count: optimizer steps in a run.
        slice_step_count: the same for a volume's slices, which are many.
        filters: of a DynUNet, for each resolution.
        decoder_widths: of a U-Net with a pretrained encoder.
        supervision_heads: the number of coarser decoder stages that get a loss of their own.
        dynunet_learning_rate: the peak learning rate of a DynUNet.
        pretrains_grayscale: whether grayscale 2D images and thick slices use the pretrained encoder.
    """

    min_image_size: int
    field_of_view_size: int
    max_patch_side: dict[int, int]
    max_slice_side: int = 256
    batch_pixels: int
    min_steps_per_epoch: int = 250
    step_count: int = 25_000
    slice_step_count: int = 25_000
    filters: tuple[int, ...] = (32, 64, 128, 256, 320, 320)
    decoder_widths: tuple[int, ...] = (256, 128, 64, 32)
    supervision_heads: int = 2
    dynunet_learning_rate: float = 0.002
    pretrains_grayscale: bool = False


PRESETS = {
    "cpu": Preset(
        min_image_size=128,
        field_of_view_size=224,
        max_patch_side={2: 160, 3: 96},
        max_slice_side=128,
        batch_pixels=120_000,
        min_steps_per_epoch=50,
        step_count=5000,
        slice_step_count=10_000,
        filters=(16, 32, 64, 128, 192, 256),
        decoder_widths=(128, 64, 32, 16),
        supervision_heads=0,
        dynunet_learning_rate=0.008,
        pretrains_grayscale=True,
    ),
    "small_gpu": Preset(
        min_image_size=256, field_of_view_size=352, max_patch_side={2: 320, 3: 96}, batch_pixels=1_000_000
    ),
    "gpu": Preset(min_image_size=384, field_of_view_size=352, max_patch_side={2: 512, 3: 128}, batch_pixels=3_200_000),
}

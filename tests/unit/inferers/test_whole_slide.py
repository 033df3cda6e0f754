import numpy as np
import pytest
import tifffile
import torch

from evseg.inferers.whole_slide import TILE_SIZE, WholeSlideInferer
from evseg.io.scan import Scan
from evseg.plan import Plan
from evseg.transforms.postprocessing import Postprocessor
from evseg.transforms.preprocessing import Preprocess, resize
from evseg.utils.errors import UserError

PLAN = Plan(
    channels=3,
    class_names=["background", "gland"],
    mean=[0.5] * 3,
    std=[0.25] * 3,
    patch=[16, 16],
    spacing=[0.00062] * 2,
    scale=0.5,
)


def write_slide(path, pixels, description="Aperio Image Library\n|MPP = 0.62"):
    tifffile.imwrite(path, pixels, tile=(256, 256), description=description, metadata=None)
    return path


def predict_logits(image):
    """Dark neighbourhoods are foreground. The result depends on context, so it needs the halo."""
    brightness = torch.nn.functional.avg_pool2d(image.mean(1, keepdim=True), 9, 1, 4)
    return 4 * torch.cat([brightness, -brightness], 1)


def infer_slide(path, pixel_size=None):
    preprocess = Preprocess(plan=PLAN, pixel_size=pixel_size)
    inferer = WholeSlideInferer(block=260)
    return inferer(path, predict=predict_logits, preprocess=preprocess, postprocessor=Postprocessor(plan=PLAN))


def test_tiles_match_a_single_pass_and_blocks_without_tissue_are_skipped(tmp_path):
    pixels = np.full((560, 1200, 3), 244, np.uint8)
    pixels[:, :1000] = np.random.default_rng(0).integers(0, 256, (28, 50, 1)).repeat(20, 0).repeat(20, 1)
    logits = predict_logits(Preprocess(plan=PLAN)(Scan(np.moveaxis(pixels, -1, 0)), "image")[None])
    expected = Postprocessor(plan=PLAN).compute_maps(resize(logits, pixels.shape[:2]))

    blocks = list(infer_slide(write_slide(tmp_path / "s.svs", pixels)))
    assert [block.prediction is not None for block in blocks] == [True, True, False] * 2
    tiles = [tile for block in blocks if block.prediction for tile in block.prediction.tiles]
    assert [(tile.row, tile.column) for tile in tiles] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    for row, column, maps in tiles:
        region = np.s_[row * TILE_SIZE : (row + 1) * TILE_SIZE, column * TILE_SIZE : (column + 1) * TILE_SIZE]
        assert (maps.seg == expected.seg[region]).mean() > 0.995
        np.testing.assert_allclose(maps.uncertainty, expected.uncertainty[region], atol=0.02)


def test_slide_without_metadata_requires_pixel_size(tmp_path):
    path = write_slide(tmp_path / "s.tif", np.zeros((256, 256, 3), np.uint8), description=None)
    with pytest.raises(UserError, match="--pixel_size"):
        infer_slide(path)
    assert infer_slide(path, pixel_size=0.31).downsample.tolist() == [4, 4]


def test_block_must_be_positive():
    with pytest.raises(UserError, match=r"slides::block.*got 0"):
        WholeSlideInferer(block=0)


def test_12_bit_channel_pages_give_the_mask_of_the_plain_slide(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (13, 60, 3), np.uint8).repeat(20, 0).repeat(20, 1)
    pixels[:, 700:] //= 5  # the last block alone would pass for 10 bits
    pages = np.moveaxis((pixels * (4095 / 255)).round().astype(np.uint16), -1, 0)
    with tifffile.TiffWriter(tmp_path / "s.ome.tif") as tiff:
        options = {"tile": (256, 256), "photometric": "minisblack"}
        tiff.write(pages, subifds=1, metadata={"axes": "CYX"}, **options)
        tiff.write(pages[:, ::4, ::4], subfiletype=1, **options)
    actual, expected = (
        np.hstack([tile.maps.seg for block in infer_slide(path, 0.62) for tile in block.prediction.tiles])
        for path in (tmp_path / "s.ome.tif", write_slide(tmp_path / "s.svs", pixels))
    )
    assert (actual == expected).mean() > 0.995


def test_blocks_share_the_z_score_of_the_whole_slide(tmp_path):
    plan = Plan(channels=1, class_names=["background", "cell"], mean=[0], std=[1], patch=[16, 16], intensity="mri")
    pixels = np.random.default_rng(0).integers(0, 256, (13, 60), np.uint8).repeat(20, 0).repeat(20, 1)
    pixels[:, 700:] //= 5
    preprocess, postprocessor = Preprocess(plan=plan), Postprocessor(plan=plan)
    expected = postprocessor.compute_maps(predict_logits(preprocess(Scan(pixels[None]))[None])).seg
    blocks = WholeSlideInferer(block=260)(
        write_slide(tmp_path / "s.svs", pixels),
        predict=predict_logits,
        preprocess=preprocess,
        postprocessor=postprocessor,
    )
    actual = np.hstack([tile.maps.seg for block in blocks for tile in block.prediction.tiles])
    assert (actual == expected).mean() > 0.995

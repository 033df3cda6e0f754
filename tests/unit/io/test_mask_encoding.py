"""A dataset's masks decode to the labels that were written, or are refused with the cause."""

import re
import tempfile
from pathlib import Path

import nrrd
import numpy as np
import pytest
from helpers import write_image, write_volume
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter

from evseg.io.mask_encoding import infer_evaluation_encoding, infer_mask_classes
from evseg.io.mask_kinds import MaskStatistics
from evseg.io.masks import decode_mask, read_mask
from evseg.plan import MaskEncoding, Plan
from evseg.utils.errors import UserError

SIZE = 48
CASE_COUNT = 5


def generate_anatomy(layout, label_count, rng):
    """Return a 2D mask in which each of the labels 1 to ``label_count`` occurs."""
    rows, columns = np.indices((SIZE, SIZE)) - SIZE / 2 + rng.uniform(-1, 1, (2, 1, 1))
    radius = np.hypot(rows, columns)
    labels = np.zeros((SIZE, SIZE), int)
    if layout == "rings" and label_count <= 14:  # each is 1.5 pixels wide; their values rise towards a core
        labels = np.ceil((23 - radius) / 1.5).clip(0, label_count).astype(int)
    elif layout in ("sectors", "cortex") and label_count <= 40:
        sector = (label_count * (np.arctan2(rows, columns) / (2 * np.pi) + 0.5)).astype(int) % label_count
        labels = np.where((radius < 21) & (radius > (19 if layout == "cortex" else 0)), 1 + sector, 0)
    else:
        side = 1 if layout == "dots" else 2
        pitch = 2 if layout == "touching" else 3
        grid_size = int(np.ceil(label_count**0.5))
        for label, cell in enumerate(rng.permutation(label_count), 1):
            row, column = pitch * np.array(divmod(cell, grid_size))
            labels[row : row + side, column : column + side] = label
    return labels


def create_colors(labels):
    """Return distinct colors whose packed values rise with the label."""
    indices = np.arange(labels.max() + 1)
    colors = np.stack([indices * 255 // indices[-1], indices * 97 % 256, 200 + 0 * indices], 1).astype(np.uint8)
    colors[0] = 0
    return colors


def create_palette_image(labels):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette(create_colors(labels).tobytes())
    return image


def write_segmentation(path, layers, segments):
    """Write a 3D Slicer file. ``segments`` lists the name, value and layer of each, or only the name."""
    directions = np.eye(3) if layers.ndim == 3 else np.vstack([np.full(3, np.nan), np.eye(3)])
    nrrd.write(str(path), layers.astype(np.uint8), {"space": "LPS", "space directions": directions})
    fields = [
        f"Segment{index}_{key}:={value}\n"
        for index, segment in enumerate(segments)
        for key, value in zip(("Name", "LabelValue", "Layer"), segment, strict=False)
    ]
    path.write_bytes(path.read_bytes().replace(b"\n\n", f"\n{''.join(fields)}\n".encode(), 1))
    return path


def write_shuffled_segmentation(path, labels):
    values = np.array([0, *1 + np.random.default_rng(int(path.stem)).permutation(labels.max())])
    segments = [(f"{label:03d}", values[label], 0) for label in range(1, len(values))]
    return write_segmentation(path.with_suffix(".nrrd"), values[labels][..., None], segments)


def encode_as_image(suffix, convert):
    return lambda path, labels: write_image(path.with_suffix(suffix), convert(labels))


def encode_as_volume(convert):
    return lambda path, labels: write_volume(path.with_suffix(".nii.gz"), convert(labels)[..., None], np.eye(4))


def spread_gray_levels(labels):
    return (labels * 255 // labels.max()).astype(np.uint8)


WRITERS = {
    "numbers": encode_as_image(".png", np.uint8),
    "gray_levels": encode_as_image(".png", spread_gray_levels),
    "gray_rgb": encode_as_image(".bmp", lambda labels: np.dstack([spread_gray_levels(labels)] * 3)),
    "bright_numbers": encode_as_image(".png", lambda labels: np.uint8((labels > 0) * (254 - labels.max()) + labels)),
    "16_bit": encode_as_image(".png", lambda labels: np.uint16(labels * (65535 // labels.max()))),
    "float": encode_as_image(".tif", np.float32),
    "palette": encode_as_image(".png", create_palette_image),
    "colors": encode_as_image(".png", lambda labels: create_colors(labels)[labels]),
    "colors_on_white": encode_as_image(
        ".png", lambda labels: np.where(labels[..., None] > 0, create_colors(labels)[labels], 255).astype(np.uint8)
    ),
    "transparent": encode_as_image(
        ".png", lambda labels: np.dstack([create_colors(labels)[labels], np.uint8(255 * (labels > 0))])
    ),
    "freesurfer": encode_as_volume(lambda labels: np.int16(labels + 1000 * (labels > 0))),
    "float_volume": encode_as_volume(np.float32),
    "slicer": write_shuffled_segmentation,
}


def read_statistics(paths):
    return [MaskStatistics.from_mask(path, read_mask(path)) for path in paths]


def decode_file(path, encoding):
    mask = read_mask(path)
    classes, instances = decode_mask(mask.pixels[0], encoding, path, mask.segment_names)
    return classes.squeeze(), None if instances is None else instances.squeeze()


def create_plan(classes):
    fields = {"class_names": classes.names, "class_values": classes.values, "masks": classes.encoding}
    return Plan(channels=1, mean=[0], std=[1], patch=[8, 8], **fields)


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=30)
@given(
    layout=st.sampled_from(["sectors", "rings", "cortex", "dots", "spots", "touching"]),
    label_count=st.sampled_from([1, 2, 3, 5, 14, 40, 200]),
    kind=st.sampled_from([None, "classes", "instances"]),
    seed=st.integers(0, 99),
)
def test_each_encoding_round_trips_or_asks_for_its_kind(writer, layout, label_count, kind, seed):
    rng = np.random.default_rng(seed)
    anatomies = [generate_anatomy(layout, label_count, rng) for _ in range(CASE_COUNT)]
    with tempfile.TemporaryDirectory() as directory:
        paths = [WRITERS[writer](Path(directory, str(index)), labels) for index, labels in enumerate(anatomies)]
        statistics = read_statistics(paths)
        if kind is None and label_count > 32 and writer != "slicer":
            with pytest.raises(UserError, match=f"^{re.escape(directory)}.*--masks instances or --masks classes"):
                infer_mask_classes(statistics)
            return
        classes = infer_mask_classes(statistics, kind)
        assert infer_evaluation_encoding(statistics, create_plan(classes)) == classes.encoding
        for path, labels in zip(paths, anatomies, strict=True):
            decoded, instances = decode_file(path, classes.encoding)
            if kind == "instances":
                np.testing.assert_array_equal(decoded, labels > 0)
                ids = decoded if instances is None else instances
                assert len(np.unique(ids)) == len(set(zip(ids.flat, labels.flat, strict=True))) == label_count + 1
            else:
                numbers = [0, *map(int, classes.names[1:])] if writer == "slicer" else range(label_count + 1)
                np.testing.assert_array_equal(np.array(numbers)[decoded], labels)


def blur(levels, sigma=0.8):
    return gaussian_filter(levels.astype(float), sigma, axes=(0, 1)).round().astype(np.uint8)


def write_recompressed(path, pixels):
    with Image.open(write_image(path.with_suffix(".jpg"), pixels)) as image:
        return write_image(path.with_suffix(".png"), np.array(image))


def write_supersampled(path, pixels):
    shifted = np.roll(pixels.repeat(2, 0).repeat(2, 1), 1, (0, 1))
    return write_image(path.with_suffix(".png"), Image.fromarray(shifted).reduce(2))


BLENDING_WRITERS = {
    "jpeg": lambda path, pixels: write_image(path.with_suffix(".jpg"), pixels),
    "jpeg_95": lambda path, pixels: write_image(path.with_suffix(".jpg"), pixels, quality=95),
    "jpeg_as_png": write_recompressed,
    "anti_aliased": lambda path, pixels: write_image(path.with_suffix(".png"), blur(pixels, 0.5)),
    "supersampled": write_supersampled,
}


@pytest.mark.parametrize("writer", BLENDING_WRITERS)
@pytest.mark.parametrize("color", [255, (255, 0, 0)])
@pytest.mark.parametrize("blended_count", [1, CASE_COUNT])
def test_blended_binary_masks_are_thresholded(writer, color, blended_count, tmp_path):
    labels = generate_anatomy("sectors", 1, np.random.default_rng(0))
    pixels = np.multiply.outer(labels, color).astype(np.uint8)
    paths = [BLENDING_WRITERS[writer](tmp_path / str(index), pixels) for index in range(blended_count)]
    paths += [write_image(tmp_path / f"{index}.png", pixels) for index in range(blended_count, CASE_COUNT)]
    encoding = infer_mask_classes(read_statistics(paths)).encoding
    assert encoding.kind == "binary"
    is_interior = np.abs(gaussian_filter(labels * 1.0, 0.7) - 0.5) > 0.4
    np.testing.assert_array_equal(decode_file(paths[0], encoding)[0][is_interior], labels[is_interior])


@pytest.mark.parametrize(("layout", "sigma"), [("sectors", 4), ("cortex", 0.6)])
def test_wide_blur_and_thin_smooth_lines_are_binary(layout, sigma, tmp_path):
    labels = generate_anatomy(layout, 1, np.random.default_rng(0))
    path = write_image(tmp_path / "mask.png", blur(255 * labels, sigma))
    assert infer_mask_classes(read_statistics([path])).encoding.kind == "binary"


@pytest.mark.parametrize("writer", BLENDING_WRITERS)
@pytest.mark.parametrize("colors", [[0, 100, 255], [(0, 0, 0), (255, 0, 0), (0, 255, 0)]])
@pytest.mark.parametrize(("blended_count", "kind"), [(1, None), (1, "classes"), (12, None)])
def test_blended_multi_class_masks_are_named(writer, colors, blended_count, kind, tmp_path):
    pixels = np.uint8(colors)[generate_anatomy("sectors", 2, np.random.default_rng(0))]
    paths = [BLENDING_WRITERS[writer](tmp_path / f"odd{index}", pixels) for index in range(blended_count)]
    paths += [write_image(tmp_path / f"{index}.png", pixels) for index in range(blended_count, 12)]
    with pytest.raises(UserError, match="JPEG compression or anti-aliasing") as error:
        infer_mask_classes(read_statistics(paths), kind)
    assert [problem.split(": ")[0] for problem in error.value.problems] == list(map(str, paths[:blended_count]))


def create_statistics(*value_sets):
    return [MaskStatistics(Path(f"{index}.png"), dict.fromkeys(values, 50)) for index, values in enumerate(value_sets)]


@pytest.mark.parametrize(
    ("common", "odd"),
    [((0, 1, 2), (0, 127, 254)), ((0, 255), (0, 128)), ((0, 255), (0, 254, 255)), ((0, 1, 2), (0, 255))],
)
def test_mask_in_another_encoding_is_named(common, odd):
    with pytest.raises(UserError, match=r"^5\.png: contains .*--masks"):
        infer_mask_classes(create_statistics(*[common] * 5, odd))


def test_rare_consecutive_class_is_not_an_outlier():
    assert infer_mask_classes(create_statistics(*[(0, 1)] * 5, (0, 2))).values == [0, 1, 2]


def test_value_that_is_not_declared_is_named():
    declared_class_names = {0: "background", 1: "a", 2: "b"}
    with pytest.raises(UserError, match=r"^1\.png.*dataset.json declares only \{0, 1, 2\}"):
        infer_mask_classes(create_statistics((0, 1, 2), (0, 1, 3)), declared=declared_class_names)
    assert infer_mask_classes(create_statistics((0, 255)), declared={0: "glass", 1: "a"}).names == ["glass", "a"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 1, 2], [0, 1, 1]), ([0, 100, 255], [0, 0, 1]), ([0, 2, 1001], [0, 1, 1]), ([0, 100], [0, 1])],
)
def test_explicit_binary_kind_is_obeyed(values, expected):
    encoding = infer_mask_classes(create_statistics(values), "binary").encoding
    assert decode_mask(np.array([values]), encoding, "mask")[0].tolist() == [expected]


@pytest.mark.parametrize("model_kind", ["binary", "instances"])
def test_evaluation_asks_the_question_of_training(model_kind):
    plan = create_plan(infer_mask_classes(create_statistics((0, 1)), model_kind))
    masks = create_statistics((0, 1, 255), (0, 1))
    with pytest.raises(UserError) as expected:
        infer_mask_classes(masks)
    with pytest.raises(UserError, match=re.escape(str(expected.value))):
        infer_evaluation_encoding(masks, plan)
    assert infer_evaluation_encoding(masks, plan, ignore=255) == MaskEncoding(kind=model_kind, ignore=255)


def test_binary_model_refuses_classes_in_separate_masks():
    plan = create_plan(infer_mask_classes(create_statistics((0, 1))))
    with pytest.raises(UserError, match="the model has one foreground class"):
        infer_evaluation_encoding(create_statistics((0, 1), (0, 2)), plan)
    assert infer_evaluation_encoding(create_statistics((0,), (0,)), plan).kind == "binary"


def test_evaluation_matches_declared_classes_by_name():
    masks = create_statistics((0, 1, 2))
    plan = create_plan(infer_mask_classes(masks, declared={0: "background", 1: "liver", 2: "spleen"}))
    declared_class_names = {0: "background", 1: "Spleen", 2: "Liver"}
    assert infer_evaluation_encoding(masks, plan, declared=declared_class_names).values == [0, 2, 1]


VOLUME = np.arange(3, dtype=np.uint8).repeat(4).reshape(3, 2, 2)


def test_slicer_segments_are_matched_by_name_across_values_and_layers(tmp_path):
    layers = np.stack([VOLUME == 2, VOLUME == 1])
    paths = [
        write_segmentation(tmp_path / "0.nrrd", VOLUME, [("Läsion #1", 1, 0), ("spleen", 2, 0), ("empty", 3, 0)]),
        write_segmentation(tmp_path / "1.nrrd", VOLUME, [("Läsion #1", 1, 0), ("spleen", 2, 0)]),
        write_segmentation(tmp_path / "2.nrrd", np.array([0, 2, 1])[VOLUME], [("Spleen", 1, 0), ("Läsion #1", 2, 0)]),
        write_segmentation(tmp_path / "3.nrrd", VOLUME * 0, [("spleen", 1, 0)]),
        write_segmentation(tmp_path / "4.nrrd", layers, [("spleen", 1, 0), ("Läsion #1", 1, 1)]),
        write_segmentation(tmp_path / "5.nrrd", layers[::-1], [("Läsion #1",), ("spleen",)]),
    ]
    classes = infer_mask_classes(read_statistics(paths))
    assert classes.names == ["background", "Läsion #1", "spleen"]
    for path in paths:
        np.testing.assert_array_equal(decode_file(path, classes.encoding)[0], VOLUME * (path.stem != "3"))

    unnamed = write_segmentation(tmp_path / "plain.nrrd", VOLUME, [])
    with pytest.raises(UserError, match=r"plain\.nrrd: has no segment names"):
        infer_mask_classes(read_statistics([*paths, unnamed]))
    unknown = write_segmentation(tmp_path / "new.nrrd", VOLUME, [("kidney", 1, 0), ("spleen", 2, 0)])
    with pytest.raises(UserError, match=r"new\.nrrd: contains the segment 'kidney'"):
        decode_file(unknown, classes.encoding)


def test_overlapping_slicer_segments_are_refused(tmp_path):
    path = write_segmentation(tmp_path / "0.nrrd", np.stack([VOLUME > 0, VOLUME > 1]), [("a", 1, 0), ("b", 1, 1)])
    with pytest.raises(UserError, match="'a' and 'b' overlap"):
        read_mask(path)


@pytest.mark.parametrize("background", [0, 255])
@pytest.mark.parametrize("file_format", ["rgba.png", "rgba.tif", "la.png", "palette.png", "faint.png", "smooth.png"])
def test_black_strokes_on_a_transparent_background_are_foreground(file_format, background, tmp_path):
    labels = generate_anatomy("rings", 1, np.random.default_rng(0)).astype(np.uint8)
    gray = np.uint8(background * (labels == 0))
    alpha = {"faint.png": 90 * labels, "smooth.png": blur(255 * labels, 0.5)}.get(file_format, 255 * labels)
    image = Image.fromarray(np.dstack([gray * (alpha == 0)] * (1 if file_format == "la.png" else 3) + [alpha]))
    if file_format == "palette.png":
        image = Image.fromarray(labels)
        image.putpalette([background] * 3 + [0] * 3)
        image.info["transparency"] = 0
    path = write_image(tmp_path / file_format, image)
    encoding = infer_mask_classes(read_statistics([path])).encoding
    np.testing.assert_array_equal(decode_file(path, encoding)[0], labels)


def test_black_strokes_beside_colored_ones_are_a_class(tmp_path):
    labels = generate_anatomy("cortex", 2, np.random.default_rng(0))
    colors = np.uint8([(0, 0, 0, 0), (0, 0, 0, 255), (255, 0, 0, 255)])
    path = write_image(tmp_path / "mask.png", colors[labels])
    np.testing.assert_array_equal(decode_file(path, infer_mask_classes(read_statistics([path])).encoding)[0], labels)

"""Images of one field of view are resized to one size, and all other images keep their pixel size."""

import numpy as np
import pytest
from planning import plan_dataset

from evseg.io.scan import Scan
from evseg.transforms.preprocessing import Preprocess


def draw_disc(shape, radius):
    return np.hypot(*(np.indices(shape) - np.reshape(shape, (2, 1, 1)) / 2)) < radius


def generate_frame(rng, shape, radius, has_field_stop=False):
    image = rng.integers(100, 255, (*shape, 3), np.uint8)
    if has_field_stop:
        image *= draw_disc(shape, 0.55 * min(shape))[..., None]
    return image, draw_disc(shape, radius)


def generate_endoscopy(_, rng):
    return generate_frame(rng, (300, 400), rng.uniform(40, 90), has_field_stop=True)


def generate_photograph(index, rng):
    size = 200 + 40 * index
    return generate_frame(rng, (size, size), size * rng.uniform(0.2, 0.25))


def generate_tile(index, rng):
    return generate_frame(rng, (200 + 40 * index,) * 2, rng.uniform(40, 50))


def generate_fluorescence(_, rng):
    mask = np.roll(draw_disc((300, 400), 30), rng.integers(-80, 80, 2), (0, 1))
    return (200 * mask + rng.integers(0, 10, mask.shape)).astype(np.uint8), mask


@pytest.mark.parametrize(
    ("generate_case", "options", "is_resized"),
    [
        (generate_endoscopy, {}, True),
        (generate_photograph, {}, True),
        (generate_tile, {}, False),
        (generate_fluorescence, {}, False),
        (generate_endoscopy, {"pixel_size": 10.0}, False),
        (generate_endoscopy, {"scale": 0.5}, False),
        (generate_endoscopy, {"image_size": None}, False),
        (generate_tile, {"image_size": 128}, True),
        (generate_tile, {"image_size": 128, "pixel_size": 10.0}, True),
    ],
)
def test_only_one_field_of_view_is_resized_to_one_size(generate_case, options, is_resized, tmp_path):
    plan = plan_dataset(tmp_path, generate_case, **options)
    preprocess = Preprocess(plan=plan)
    small, large = (preprocess(Scan(np.zeros((plan.channels, 300 * zoom, 400 * zoom), np.uint8))) for zoom in (1, 2))
    assert large.shape[1] == pytest.approx(small.shape[1] * (1 if is_resized else 2), abs=1)
    assert large.shape[2] / large.shape[1] == pytest.approx(4 / 3, abs=0.02)


def test_thin_structures_keep_the_resolution_of_a_field_of_view(tmp_path):
    plan = plan_dataset(tmp_path, lambda _, rng: generate_frame(rng, (400, 400), 4, has_field_stop=True))
    assert (plan.image_size, plan.scale) == (400, 1)

import numpy as np

from evseg.data.cases import read_labeled_case
from evseg.data.layouts import find_labeled_cases
from evseg.data.synthetic import generate_gland_image, write_glands


def test_output_is_a_reproducible_glas_dataset(tmp_path):
    cases = find_labeled_cases(write_glands(tmp_path, train=1, test=2, shape=(32, 48)))
    assert [(case.name, case.patient) for case in cases] == [("testA_1", "2"), ("testB_1", "3"), ("train_1", "1")]
    scan, mask = read_labeled_case(cases[-1])
    image, instances = generate_gland_image(np.random.default_rng(0), (32, 48))
    np.testing.assert_array_equal(scan.pixels, np.moveaxis(image, -1, 0))
    np.testing.assert_array_equal(mask.pixels[0], instances)
    assert instances.max() > 1

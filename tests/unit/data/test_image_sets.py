import numpy as np
import pytest
from helpers import write_image

from evseg.data import add_label_noise, align_classes, count_classes, create_classification_plan, list_image_cases
from evseg.data.image_sets import ImageSet, read_class_directories
from evseg.utils.errors import UserError


def read_generated_images(directory, *names):
    """Image k has intensity 100 k."""
    for index, name in enumerate(names):
        write_image(directory / f"{name}.png", np.full((5 + index, 6), 100 * index, np.uint8))
    return read_class_directories(directory, size=4)


def test_directories_define_classes_and_roles(tmp_path):
    images = read_generated_images(tmp_path, "train/cat/1", "train/dog/1", "val/dog/1")
    assert (images.images.shape, images.classes) == ((3, 3, 4, 4), ["cat", "dog"])
    assert (count_classes(images), count_classes(images, enabled=False)) == ([1, 2], None)
    assert (images.select_role("validation").images == 200).all()
    cases = list_image_cases(images)
    assert [(case.split, case.class_index) for case in cases] == [("train", 0), ("train", 1), ("validation", 1)]
    assert len({case.fingerprint for case in cases}) == 3
    assert images.get_subset([cases[2], cases[0]]).images[:, 0, 0, 0].tolist() == [0, 200]


def test_train_can_be_a_class_name(tmp_path):
    assert read_generated_images(tmp_path, "car/1", "train/1").classes == ["car", "train"]


def test_image_outside_class_directory_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"test/1\.png is not in a class directory"):
        read_generated_images(tmp_path, "train/cat/1", "train/dog/1", "test/1")


def test_labels_are_renumbered_to_the_plans_classes(tmp_path):
    plan = create_classification_plan(read_generated_images(tmp_path / "training", "cat/1", "dog/1"))
    assert (plan.task, plan.patch) == ("classification", [4, 4])
    assert plan.mean + plan.std == pytest.approx([50 / 255] * 6, abs=1e-4)
    dogs = read_generated_images(tmp_path / "dogs", "dog/1")
    assert align_classes(dogs, plan=plan).labels.tolist() == [1]
    with pytest.raises(UserError, match="'dog' is the only class"):
        create_classification_plan(dogs)
    with pytest.raises(UserError, match="class 'bird' is not one of"):
        align_classes(read_generated_images(tmp_path / "birds", "bird/1"), plan=plan)


def test_label_noise_changes_exactly_its_fraction_of_the_labels():
    labels = np.arange(200) % 4
    images = ImageSet(np.zeros((200, 1, 1, 1), np.uint8), labels, labels.astype(str), labels.astype(str), list("abcd"))
    noisy_labels = add_label_noise(images, fraction=0.2).labels
    assert (noisy_labels != images.labels).sum() == 40
    assert set((noisy_labels - images.labels) % 4) == {0, 1, 2, 3}
    assert np.array_equal(add_label_noise(images, fraction=0.2).labels, noisy_labels)
    assert np.array_equal(add_label_noise(images, fraction=0.0).labels, np.arange(200) % 4)

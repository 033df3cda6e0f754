"""Reads MNIST, CIFAR-10 and SVHN from their original files, and downloads missing files.

Checksums are verified for downloads only, not for existing files.
"""

from __future__ import annotations

import gzip
import hashlib
import io
import pickle
import tarfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat

from evseg.data.cases import list_files, list_image_files
from evseg.data.image_sets import ImageSet, read_resized_image
from evseg.io.scan import wrap_read_errors
from evseg.transforms.preprocessing import resize_to_uint8
from evseg.utils.errors import UserError
from evseg.utils.files import open_atomic
from evseg.utils.logging import create_progress_bar
from evseg.utils.parallel import map_or_raise

LabeledImages = tuple[NDArray[np.uint8], NDArray[Any]]
"""``(count, channel, height, width)`` images and ``(count,)`` labels."""
Checksums = Mapping[str, str]
"""The MD5 digest of each file, by file name."""

DIGIT_CLASSES = [str(digit) for digit in range(10)]
CIFAR_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
MNIST_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
CIFAR_CHECKSUMS = {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}
SVHN_CHECKSUMS = {
    "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
    "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
}

_CIFAR_BATCH_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
_CIFAR_IMAGE_SHAPE = (3, 32, 32)
_CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32
_DOWNLOAD_TIMEOUT_SECONDS = 60
_DOWNLOAD_CHUNK_BYTES = 2**20


def download_file(url: str, path: Path, md5: str) -> Path:
    """Download ``url`` to ``path`` atomically, and verify its checksum.

    MONAI's ``download_url`` is not used because it has no timeout and ignores permission errors.
    """
    digest = hashlib.md5(usedforsecurity=False)
    advice = f"Retry, or copy the file to {path.parent}."
    with open_atomic(path) as file:
        try:
            with urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
                chunks = iter(lambda: response.read(_DOWNLOAD_CHUNK_BYTES), b"")
                for chunk in create_progress_bar(chunks, f"{path.name} (MB)"):
                    digest.update(chunk)
                    file.write(chunk)
        except OSError as error:
            raise UserError(f"{url}: cannot be downloaded ({error}). {advice}") from error
        if digest.hexdigest() != md5:
            raise UserError(f"{url}: checksum mismatch (MD5 {digest.hexdigest()}, expected {md5}). {advice}")
    return path


def _find_file(root: Path, *names: str) -> Path | None:
    """Return the first of ``names`` that exists under ``root``. Some MNIST copies have ``.idx`` for ``-idx``."""
    paths = list_files(root) if root.is_dir() else []
    paths_by_name = {path.name.replace(".idx", "-idx"): path for path in paths}
    return next((paths_by_name[name] for name in names if name in paths_by_name), None)


def _find_or_download_files(root: Path, url: str | None, checksums: Checksums) -> list[Path]:
    """A dry run sets ``url`` to None."""
    existing_paths = {name: _find_file(root, name.removesuffix(".gz"), name) for name in checksums}
    if not any(existing_paths.values()) and root.is_dir() and list_image_files(root):
        raise UserError(
            f"dataset_dir: {root} contains image files, not the benchmark. "
            "Specify the benchmark's directory, or an empty directory to download it."
        )
    if url is None and not all(existing_paths.values()):
        raise UserError(f"dataset_dir: {root} lacks the benchmark's files, and a dry run does not download them.")
    return [
        path or download_file(f"{url}{name}", root / name, checksums[name]) for name, path in existing_paths.items()
    ]


def _create_image_set(train: LabeledImages, test: LabeledImages, classes: list[str], root: Path) -> ImageSet:
    names = []
    roles = []
    for role, (images, labels) in {"train": train, "test": test}.items():
        if len(images) != len(labels) or not len(labels) or labels.max() >= len(classes):
            raise UserError(
                f"dataset_dir: {root} has {len(images)} {role} images and {len(labels)} labels; expected one label "
                f"below {len(classes)} per image. Delete the files to download them again."
            )
        names += [f"{role}_{index}" for index in range(len(labels))]
        roles += [role] * len(labels)
    all_images = np.ascontiguousarray(np.concatenate([train[0], test[0]]))
    all_labels = np.concatenate([train[1], test[1]]).astype(np.int64)
    return ImageSet(all_images, all_labels, np.array(names), np.array(roles), classes)


def _read_idx(path: Path) -> NDArray[np.uint8]:
    with wrap_read_errors(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        # The header is a 4-byte magic number, whose last byte is the axis count, and a 32-bit size for each axis.
        axis_count = content[3]
        shape = np.frombuffer(content, ">u4", count=axis_count, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * axis_count).reshape(shape)


def read_mnist(
    dataset_dir: Path | str,
    *,
    url: str = "https://ossci-datasets.s3.amazonaws.com/mnist/",
    checksums: Checksums = MNIST_CHECKSUMS,
) -> ImageSet:
    """Read the IDX files, compressed or not. Missing files are downloaded from the base URL ``url``."""
    root = Path(dataset_dir)
    train_images, train_labels, test_images, test_labels = map(_read_idx, _find_or_download_files(root, url, checksums))
    train = (train_images[:, None], train_labels)
    test = (test_images[:, None], test_labels)
    return _create_image_set(train, test, DIGIT_CLASSES, root)


class _PickleStub:
    """Replaces every class and function that a pickle references, and only stores its arguments or state."""

    def __init__(self, *arguments: Any) -> None:
        self.state = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _PickleStub


def _parse_cifar_batch(file_name: str, content: bytes) -> LabeledImages:
    if file_name.endswith(".bin"):
        records = np.frombuffer(content, np.uint8).reshape(-1, _CIFAR_RECORD_BYTES)
        return records[:, 1:].reshape(-1, *_CIFAR_IMAGE_SHAPE), records[:, 0]
    batch = _RestrictedUnpickler(io.BytesIO(content), encoding="bytes").load()
    buffer = next(item for item in batch[b"data"].state if isinstance(item, bytes | bytearray))
    return np.frombuffer(buffer, np.uint8).reshape(-1, *_CIFAR_IMAGE_SHAPE), np.array(batch[b"labels"], np.uint8)


def read_cifar10(
    dataset_dir: Path | str, *, url: str = "https://www.cs.toronto.edu/~kriz/", checksums: Checksums = CIFAR_CHECKSUMS
) -> ImageSet:
    """Read the binary or Python batches, extracted or archived, without executing pickled code.

    A missing archive is downloaded from the base URL ``url``.
    """
    root = Path(dataset_dir)
    batches = {}
    for name in _CIFAR_BATCH_NAMES:
        if path := _find_file(root, name + ".bin", name):
            with wrap_read_errors(path):
                batches[name] = _parse_cifar_batch(path.name, path.read_bytes())
    if len(batches) < len(_CIFAR_BATCH_NAMES):
        archive_path = _find_file(root, "cifar-10-python.tar.gz") or _find_or_download_files(root, url, checksums)[0]
        with wrap_read_errors(archive_path), tarfile.open(archive_path) as archive:
            for member in archive:
                name = Path(member.name).stem
                if name in _CIFAR_BATCH_NAMES and (file := archive.extractfile(member)):
                    batches[name] = _parse_cifar_batch(member.name, file.read())
            batches = {name: batches[name] for name in _CIFAR_BATCH_NAMES}
    *train_batches, test = batches.values()
    train_images = np.concatenate([images for images, _ in train_batches])
    train_labels = np.concatenate([labels for _, labels in train_batches])
    return _create_image_set((train_images, train_labels), test, CIFAR_CLASSES, root)


def _read_svhn_file(path: Path) -> LabeledImages:
    with wrap_read_errors(path):
        variables = loadmat(path)
        return variables["X"].transpose(3, 2, 0, 1), variables["y"].ravel() % 10  # label 10 is the digit 0


def read_svhn(
    dataset_dir: Path | str,
    *,
    url: str = "http://ufldl.stanford.edu/housenumbers/",
    checksums: Checksums = SVHN_CHECKSUMS,
) -> ImageSet:
    """Read the cropped-digit MATLAB files. Missing files are downloaded from the base URL ``url``."""
    root = Path(dataset_dir)
    train, test = map(_read_svhn_file, _find_or_download_files(root, url, checksums))
    return _create_image_set(train, test, DIGIT_CLASSES, root)


def load_ood_images(
    ood_dir: Path | str | None, *, channels: int, size: Sequence[int], white_level: float | None = None
) -> NDArray[np.uint8]:
    """Return out-of-distribution images as ``(count, channels, *size)``.

    They are the test split of the benchmark in ``ood_dir``, or else its image files; none if ``ood_dir`` is None.
    """
    if ood_dir is None:
        return np.zeros((0, channels, *size), np.uint8)
    root = Path(ood_dir)
    if not root.is_dir():
        raise UserError(f"ood_dir: {root} is not a directory. Specify one with image files, MNIST, CIFAR-10 or SVHN.")
    readers: dict[tuple[str, ...], Callable[[Path], NDArray[np.uint8]]] = {
        ("test_32x32.mat",): lambda path: _read_svhn_file(path)[0],
        ("t10k-images-idx3-ubyte", "t10k-images-idx3-ubyte.gz"): lambda path: _read_idx(path)[:, None],
        ("test_batch.bin", "test_batch", *CIFAR_CHECKSUMS): lambda _: read_cifar10(root).select_role("test").images,
    }
    for file_names, read_images in readers.items():
        if path := _find_file(root, *file_names):
            return np.stack([resize_to_uint8(image, channels, size, path) for image in read_images(path)])
    paths = list_image_files(root)
    if not paths:
        raise UserError(f"ood_dir: {root} contains no image files, and no MNIST, CIFAR-10 or SVHN files.")
    return np.stack(list(map_or_raise(lambda path: read_resized_image(path, channels, size, white_level)[0], paths)))

import functools
import gzip
import hashlib
import http.server
import os
import pickle
import tarfile
import threading

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from evseg.data.benchmarks import MNIST_CHECKSUMS, load_ood_images, read_cifar10, read_mnist, read_svhn
from evseg.utils.errors import UserError

CIFAR_BATCH_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def generate_labeled_images(channels, side, seed):
    images = np.random.default_rng(seed).integers(0, 256, (10, channels, side, side), np.uint8)
    return images, np.arange(10, dtype=np.uint8)


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture(scope="module")
def benchmark_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    for name in ("mnist", "mnist_extracted", "cifar10", "svhn"):
        (root / name).mkdir()
    arrays = [array.squeeze() for seed in range(2) for array in generate_labeled_images(1, 28, seed)]
    for name, array in zip(MNIST_CHECKSUMS, arrays, strict=True):
        (root / "mnist" / name).write_bytes(gzip.compress(encode_idx(array)))
        (root / "mnist_extracted" / name.removesuffix(".gz").replace("-idx", ".idx")).write_bytes(encode_idx(array))
    for seed, name in enumerate(CIFAR_BATCH_NAMES):
        images, labels = generate_labeled_images(3, 32, seed)
        (root / "cifar10" / f"{name}.bin").write_bytes(np.column_stack([labels, images.reshape(10, -1)]).tobytes())
    for seed, name in enumerate(("train", "test")):
        images, labels = generate_labeled_images(3, 32, seed)
        variables = {"X": images.transpose(2, 3, 1, 0), "y": np.where(labels, labels, 10)[:, None]}
        savemat(root / "svhn" / f"{name}_32x32.mat", variables)
    return root


@pytest.fixture
def server_url(tmp_path):
    """The URL of a local HTTP server for the files in ``tmp_path``."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize(
    ("read_benchmark", "name", "channels", "side", "seed"),
    [
        (read_mnist, "mnist", 1, 28, 1),
        (read_mnist, "mnist_extracted", 1, 28, 1),
        (read_cifar10, "cifar10", 3, 32, 5),
        (read_svhn, "svhn", 3, 32, 1),
    ],
)
def test_original_formats_are_read(read_benchmark, name, channels, side, seed, benchmark_root, server_url):
    images, labels = generate_labeled_images(channels, side, seed)
    test_set = read_benchmark(benchmark_root / name, url=server_url).select_role("test")
    np.testing.assert_array_equal(test_set.images, images)
    np.testing.assert_array_equal(test_set.labels, labels)
    np.testing.assert_array_equal(load_ood_images(benchmark_root / name, channels=channels, size=(side, side)), images)


def test_pickled_code_is_not_executed(benchmark_root, server_url, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for seed, name in enumerate(CIFAR_BATCH_NAMES):
        images, labels = generate_labeled_images(3, 32, seed)
        batch = {b"data": images.reshape(10, -1), b"labels": labels.tolist(), b"batch_label": DirectoryCreator()}
        (tmp_path / name).write_bytes(pickle.dumps(batch, 3))
    expected = read_cifar10(benchmark_root / "cifar10", url=server_url)
    np.testing.assert_array_equal(read_cifar10(tmp_path, url=server_url).images, expected.images)
    assert not (tmp_path / "executed").exists()


def test_download_verifies_the_checksum(benchmark_root, server_url, tmp_path):
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(benchmark_root / "cifar10", "cifar-10-batches-bin")
    md5 = hashlib.md5((tmp_path / "cifar.tar.gz").read_bytes()).hexdigest()
    dataset_dir = tmp_path / "download"
    with pytest.raises(UserError, match="checksum mismatch"):
        read_cifar10(dataset_dir, url=server_url, checksums={"cifar.tar.gz": "0"})
    with pytest.raises(UserError, match="cannot be downloaded"):
        read_cifar10(dataset_dir, url=server_url, checksums={"missing.tar.gz": md5})
    assert not list(dataset_dir.iterdir())
    assert len(read_cifar10(dataset_dir, url=server_url, checksums={"cifar.tar.gz": md5})) == 60


def test_image_directory_is_valid_as_ood_dir_but_not_as_a_benchmark(server_url, tmp_path):
    Image.new("RGB", (4, 4), (9, 9, 9)).save(tmp_path / "image.png")
    np.testing.assert_array_equal(load_ood_images(tmp_path, channels=1, size=(2, 3)), np.full((1, 1, 2, 3), 9))
    with pytest.raises(UserError, match="not the benchmark"):
        read_mnist(tmp_path, url=server_url)

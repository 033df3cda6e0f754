"""A stream must give the logits of the tensor path, which is MONAI's sliding_window_inference."""

import pytest
import torch
from monai.handlers import MeanDice
from monai.transforms import AsDiscreted, Compose

from evseg import logit_stream
from evseg.control import LogitSample
from evseg.engines import Evaluator
from evseg.handlers import MeanIoU, MetricsHandler
from evseg.inferers import FlipSlidingWindowInferer, sliding_window
from evseg.logit_stream import LogitStream, crop_box
from evseg.metrics import Foreground, Overlap
from evseg.networks import EvidentialHead
from evseg.transforms import EvidentialActivationsd
from evseg.transforms.preprocessing import resize

CHANNEL_COUNT = 3


@pytest.fixture(autouse=True)
def stream_small_cases(monkeypatch):
    monkeypatch.setattr(logit_stream, "MAX_TENSOR_LOGITS", 0)
    monkeypatch.setattr(logit_stream, "_MAX_BLOCK_LOGITS", 200)


def create_network(spatial_dims, accepts_any_size=False):
    """The padded convolution makes each logit depend on the position and the orientation of its window."""
    torch.manual_seed(0)
    network = getattr(torch.nn, f"Conv{spatial_dims}d")(1, CHANNEL_COUNT, 3, padding=1)
    network.accepts_any_size = accepts_any_size
    return network


def assemble_stream(stream):
    logits = torch.zeros(stream.shape)
    for box, block in stream:
        assert block.numel() <= logit_stream._MAX_BLOCK_LOGITS
        crop_box(logits, box).add_(block)
    return logits


@pytest.mark.parametrize("max_buffer_logits", [2**29, 400])
@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize(
    ("shape", "output_shape", "zooms", "accepts_any_size"),
    [
        ((21, 30), (21, 30), [1.0], False),
        ((5, 30), (13, 47), [1.0], False),
        ((41, 30), (11, 37), [0.75, 1.25], False),
        ((21, 30), (40, 13), [0.75, 1.25], True),
        ((17, 13, 5), (17, 13, 5), [1.0], False),
        ((17, 13, 9), (6, 29, 9), [1.0], False),
    ],
)
def test_stream_equals_tensor(shape, output_shape, zooms, accepts_any_size, flips, max_buffer_logits, monkeypatch):
    monkeypatch.setattr(sliding_window, "_BUFFER_LOGITS_PER_PIXEL", 0)
    monkeypatch.setattr(sliding_window, "_MIN_BUFFER_LOGITS", max_buffer_logits)
    network = create_network(len(shape), accepts_any_size)
    image = torch.randn(1, 1, *shape)
    inferer = FlipSlidingWindowInferer(roi_size=[8] * len(shape), flips=flips, zooms=zooms, precision="float32")
    stream = inferer.create_stream(image, network)
    assert (stream.strip_count > 1) == (max_buffer_logits == 400)
    expected = resize(inferer(image, network), output_shape)
    torch.testing.assert_close(assemble_stream(stream.resize(output_shape)), expected, atol=2e-5, rtol=0)


def test_each_window_runs_once_and_buffer_is_one_window_deep():
    network = create_network(2)
    stream = FlipSlidingWindowInferer(roi_size=(8, 8)).create_stream(torch.randn(1, 1, 62, 14), network)
    window_counts = []
    network.register_forward_hook(lambda _module, _inputs, output: window_counts.append(len(output)))
    blenders = []
    original_add = sliding_window.WindowBlender._add_windows
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            sliding_window.WindowBlender, "_add_windows", lambda *args: blenders.append(args[0]) or original_add(*args)
        )
        row_counts = [len(blenders[0]._rows) for _ in stream]
    assert sum(window_counts) == 10 * 2
    assert max(row_counts) <= 8 + 200 // (CHANNEL_COUNT * 14)


def test_sample_of_stream_equals_sample_of_tensor():
    network = create_network(3)
    image = torch.randn(1, 1, 17, 13, 9)
    label = torch.randint(CHANNEL_COUNT, image.shape)
    inferer = FlipSlidingWindowInferer(roi_size=(8, 8, 8), precision="float32")
    sample = LogitSample.subsample(inferer.create_stream(image, network), label, 100, offset=5)
    torch.testing.assert_close(sample, LogitSample.subsample(inferer(image, network), label, 100, offset=5))


class UserMetric(Overlap):
    pass


@pytest.mark.parametrize(
    ("options", "is_streamed"),
    [
        ({"key_val_metric": {"iou": MeanIoU()}}, True),
        ({"postprocessing": Compose([EvidentialActivationsd("pred")])}, True),
        ({"postprocessing": Compose([AsDiscreted("pred", argmax=True)])}, False),
        ({"key_val_metric": {"iou": MeanIoU(output_transform=lambda output: output)}}, False),
        ({"key_val_metric": {"dice": MeanDice()}}, False),
        ({"val_handlers": [MetricsHandler(head=EvidentialHead(), metrics=[UserMetric()])]}, False),
        ({"val_handlers": [MetricsHandler(head=EvidentialHead(), metrics=[Foreground([Overlap()])])]}, False),
    ],
)
def test_evaluator_streams_only_to_consumers_that_accept_streams(options, is_streamed):
    evaluator = Evaluator("cpu", [], create_network(2), inferer=FlipSlidingWindowInferer(roi_size=(8, 8)), **options)
    batch = {"image": torch.randn(1, 1, 9, 9), "label": torch.zeros(1, 1, 9, 9)}
    assert isinstance(evaluator.predict(batch, postprocess=False)["pred"], LogitStream) == is_streamed

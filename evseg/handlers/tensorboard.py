"""TensorBoard logging."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from monai.handlers import TensorBoardStatsHandler

from evseg.utils import distributed
from evseg.utils.errors import require_extra


def _get_loss(output: Any) -> Any:
    return (output[0] if isinstance(output, list) else output).get("loss")


def create_tensorboard_handler(output_dir: Path | str, *, enabled: bool = True) -> TensorBoardStatsHandler | None:
    """Return a handler that logs each step's loss and ``engine.state.metrics`` to ``<output_dir>/tensorboard``.

    The result is None, which a config's handler list drops, if not ``enabled`` or on ranks other than 0.
    """
    if not enabled or distributed.get_rank():
        return None
    with require_extra("tracking"):
        from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(Path(output_dir) / "tensorboard"))
    return TensorBoardStatsHandler(writer, tag_name="train_loss", output_transform=_get_loss)

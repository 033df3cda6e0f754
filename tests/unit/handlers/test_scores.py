import json
import math
from types import SimpleNamespace

import torch
from ignite.engine import Engine

from evseg.dirichlet import Opinion
from evseg.handlers.scores import ScoreWriter
from evseg.metrics import CalibrationError, ErrorRanking, MetricInput


def test_files_are_written_when_the_engine_completes(tmp_path):
    logits = torch.randn(1, 2, 50, generator=torch.Generator().manual_seed(0))
    metrics = [CalibrationError(), ErrorRanking()]
    for metric in metrics:
        metric.update(MetricInput(Opinion(logits), torch.zeros(1, 1, 50, dtype=torch.long)))
    scores = SimpleNamespace(create_report=dict, metrics=metrics, get_rows=lambda: [{"case": "a", "dice": 0.5}])
    engine = Engine(lambda engine, _: engine.state.metrics.update(dice=0.5, mue=math.nan))
    ScoreWriter(output_dir=tmp_path, scores=scores).attach(engine)
    engine.run([0])

    assert json.loads((tmp_path / "metrics.json").read_text()) == {"dice": 0.5, "mue": None}
    assert (tmp_path / "cases.csv").read_text().splitlines() == ["case,dice", "a,0.5"]
    assert {path.name for path in tmp_path.glob("*.png")} == {"reliability.png", "risk_coverage.png"}

"""Scores several models on the same cases, and writes their paired differences."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from evseg.bundle.initialize import MISSING_DATASET_MESSAGE, find_running_workflow
from evseg.bundle.load import get_model_name
from evseg.bundle.options import PATH_OPTIONS
from evseg.bundle.process import get_raw_argument, is_monai_command_line, print_user_error
from evseg.bundle.runner import create_step_workflow
from evseg.data.split import Split
from evseg.export.directories import create_score_directory, remove_scores
from evseg.metrics.base import MetricValues, Replicates
from evseg.metrics.bootstrap import compute_interval
from evseg.plan import Plan, parse_plan
from evseg.utils import distributed
from evseg.utils.errors import UserError
from evseg.utils.files import write_json
from evseg.utils.logging import logger

COMPARISON_NAME = "comparison.json"

_LOGGED_METRICS = ("accuracy", "iou", "dice", "hd95", "surface_dice", "ece", "mue", "failure_aurc", "object_f1")


@dataclass(frozen=True)
class _Evaluation:
    """One model's results. The replicates and their settings are empty on ranks other than 0."""

    values: MetricValues
    replicates: Replicates
    bootstrap: MetricValues


def _get_directory_name(index: int) -> str:
    return f"model_{index + 1}"


def _describe_classes(plan: Plan) -> str:
    """Return what must be equal for the metrics of two models to be comparable."""
    if plan.task == "classification":
        return f"the image classes {plan.class_names}"
    return "one foreground class" if len(plan.class_values) == 2 else f"the mask values {plan.class_values}"


def _check_same_classes(bundle_roots: Sequence[Path], workflows: Sequence[ConfigWorkflow]) -> None:
    descriptions = [_describe_classes(parse_plan(workflow.parser.get_parsed_content("plan"))) for workflow in workflows]
    for root, description in zip(bundle_roots, descriptions, strict=True):
        if description != descriptions[0]:
            raise UserError(
                f"{root}: predicts {description}, but {bundle_roots[0]} predicts {descriptions[0]}. "
                "Only models with the same classes can be compared."
            )


def _keep_common_cases(splits: Sequence[Split]) -> int:
    """Reduce each split's ``test``, in place, to the cases that all have, and return their number.

    Each model selects with its own config, because a classifier's fingerprints depend on its image size.
    """
    common = set.intersection(*({(case.name, case.patient) for case in split.test} for split in splits))
    if not common:
        raise UserError(
            "dataset_dir: every case was used to train or calibrate one of the models. "
            "Provide other cases, or train the models with the same split."
        )
    for split in splits:
        split.left_out["used_by_other_model"] = len(split.test) - len(common)
        split.test = [case for case in split.test if (case.name, case.patient) in common]
    return len(common)


def _run_evaluation(workflow: ConfigWorkflow) -> _Evaluation:
    workflow.run()
    workflow.finalize()
    values = workflow.parser.get_parsed_content("evaluator").state.metrics
    if distributed.get_rank():
        return _Evaluation(values, {}, {})
    return _Evaluation(values, *workflow.parser.get_parsed_content("scores").compute_replicates())


def _compute_differences(evaluation: _Evaluation, reference: _Evaluation) -> MetricValues:
    """Return both values of each common metric, their difference, and its interval from the same resamples."""
    differences = {}
    for key, reference_value in reference.values.items():
        if key in evaluation.values and isinstance(reference_value, float):
            is_resampled = key in reference.replicates and key in evaluation.replicates
            differences[key] = {
                "value": evaluation.values[key],
                "reference": reference_value,
                "difference": evaluation.values[key] - reference_value,
                "interval": compute_interval(evaluation.replicates[key] - reference.replicates[key])
                if is_resampled
                else None,
            }
    return differences


def _log_differences(name: str, differences: MetricValues) -> None:
    logger.info("%s minus %s, with 95%% intervals:", name, _get_directory_name(0))
    for key in _LOGGED_METRICS:
        if key in differences and not math.isnan(differences[key]["difference"]):
            interval = differences[key]["interval"]
            limits = "no interval" if interval is None else "{:+.4g} to {:+.4g}".format(*interval)
            logger.info("  %s %+.4g (%s)", key, differences[key]["difference"], limits)


def _write_comparison(
    path: Path, bundle_roots: Sequence[Path], evaluations: Sequence[_Evaluation], case_count: int
) -> None:
    names = list(map(_get_directory_name, range(len(bundle_roots))))
    reference = evaluations[0]
    differences = {
        name: _compute_differences(evaluation, reference)
        for name, evaluation in zip(names[1:], evaluations[1:], strict=True)
    }
    models = {
        name: {"bundle_root": str(root), "name": get_model_name(root)}
        for name, root in zip(names, bundle_roots, strict=True)
    }
    header = {"models": models, "reference": names[0], "cases": case_count, "bootstrap": reference.bootstrap}
    write_json(path, header | {"differences": differences})
    for name, model_differences in differences.items():
        _log_differences(name, model_differences)
    logger.info("Comparison: %s", path)


def compare_models(bundle_roots: Sequence[Path], options: Mapping[str, Any]) -> None:
    """Evaluate each model into ``<output_dir>/model_<number>``, and write ``<output_dir>/comparison.json``.

    Args:
        bundle_roots: the trained bundles. The first is the reference, which is subtracted from each of the others.
        options: of the evaluate step, for every model. They include ``dataset_dir`` and ``output_dir``.
    """
    if "bundle_root" in options:
        raise UserError("bundle_root cannot be set in a comparison, because it would replace every model.")
    output_directory = Path(options["output_dir"]).expanduser()
    workflows = [
        create_step_workflow(
            root, "evaluate", (), {**options, "output_dir": output_directory / _get_directory_name(index)}
        )
        for index, root in enumerate(bundle_roots)
    ]
    _check_same_classes(bundle_roots, workflows)
    case_count = _keep_common_cases([workflow.parser.get_parsed_content("split") for workflow in workflows])
    logger.info("Comparing %d models on the %d cases that none of them has used.", len(workflows), case_count)
    outputs = create_score_directory(output_directory, [COMPARISON_NAME])
    names = list(map(_get_directory_name, range(len(bundle_roots))))
    with outputs.use(workflows[0].parser.get_parsed_content("overwrite"), lambda: remove_scores(outputs, names)):
        # Each workflow is dropped after its run, with its network and its cached cases.
        evaluations = [_run_evaluation(workflows.pop(0)) for _ in bundle_roots]
        distributed.run_on_rank_zero(
            lambda: _write_comparison(output_directory / COMPARISON_NAME, bundle_roots, evaluations, case_count)
        )


def run_comparison() -> None:
    """Compare the ``models`` of the running config, ``configs/compare.yaml``. Its other ids are evaluation options."""
    config = find_running_workflow().parser.get()
    options = {key: value for key, value in config.items() if key not in ("_meta_", "models", "run")}
    options |= {option: value for option in PATH_OPTIONS if (value := get_raw_argument(option))}
    if is_monai_command_line():
        sys.excepthook = print_user_error
        del sys.argv[1:]  # each model's initialize would read --output_dir from there
    models = config["models"]
    if not (
        isinstance(models, list | tuple) and len(models) > 1 and all(isinstance(root, str | Path) for root in models)
    ):
        raise UserError(
            f"""models={models!r} must list at least two bundle directories, as in --models "['a', 'b']"."""
        )
    if options["dataset_dir"] is None:
        raise UserError(MISSING_DATASET_MESSAGE)
    compare_models([Path(root).expanduser() for root in models], options)

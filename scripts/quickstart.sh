#!/usr/bin/env bash
# Installs evseg, then trains, evaluates and predicts in about three minutes.
# Usage: scripts/quickstart.sh [GLAS_DIRECTORY]
set -euo pipefail
source "$(dirname "$0")/environment.sh" ""

output_directory=runs/quickstart
if [ $# -gt 0 ]; then
  dataset_directory=$1
else
  dataset_directory=$output_directory/generated
  echo "No GlaS directory was given, so this run uses synthetic images. Its metrics do not apply to real tissue."
  python -m evseg.data.synthetic "$dataset_directory"
fi

evseg train "$dataset_directory" -o "$output_directory/model" --bundle glas_segmentation \
  --epochs 6 --plan::batch_size 4 --learning_rate 0.003 --controller::decisions 8 --overwrite
evseg evaluate "$dataset_directory" -m "$output_directory/model" -o "$output_directory/scores"
evseg predict "$dataset_directory" -m "$output_directory/model" -o "$output_directory/maps"
echo "Done. Open $output_directory/maps/report.html in a browser."
echo "The metrics are in $output_directory/scores, and the trained bundle is in $output_directory/model."

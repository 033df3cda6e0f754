# Compares trained bundles, as `evseg evaluate DATA -m A -m B` does. Any other option goes to each model's evaluate.json.
#   python -m monai.bundle run --config_file configs/compare.yaml --models "['A', 'B']" --dataset_dir DATA
models: []
dataset_dir: null
output_dir: scores
run: [{_target_: evseg.bundle.run_comparison}]

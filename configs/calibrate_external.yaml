# Calibrates a MONAI softmax bundle that evseg did not train, as `evseg calibrate DATA -m BUNDLE` does.
bundle_dir: null
dataset_dir: null
output_dir: runs/calibrated
review_level: 0.8
overwrite: false
run:
  - _target_: evseg.bundle.calibrate_external_bundle
    bundle_dir: "@bundle_dir"
    dataset_dir: "@dataset_dir"
    output_dir: "@output_dir"
    review_level: "@review_level"
    overwrite: "@overwrite"

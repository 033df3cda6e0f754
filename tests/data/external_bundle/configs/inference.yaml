# A softmax gland bundle in the model zoo's style. It uses nothing of evseg.
imports: [$import glob, $import torch]
bundle_root: .
dataset_dir: null
output_dir: null
network_def:
  {_target_: UNet, spatial_dims: 2, in_channels: 3, out_channels: 2, channels: [16, 32, 64], strides: [2, 2],
   num_res_units: 1, norm: batch}
preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image}
    - {_target_: EnsureChannelFirstd, keys: image}
    - {_target_: Zoomd, keys: image, zoom: 0.5, keep_size: false, mode: bilinear}
    - {_target_: ScaleIntensityRanged, keys: image, a_min: 0, a_max: 255, b_min: -1, b_max: 1}
inferer: {_target_: SlidingWindowInferer, roi_size: [48, 48], sw_batch_size: 32, overlap: 0.25}
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Activationsd, keys: pred, softmax: true}
    - {_target_: Invertd, keys: pred, transform: "@preprocessing", orig_keys: image, nearest_interp: false}
    - {_target_: AsDiscreted, keys: pred, argmax: true}
    - {_target_: RemoveSmallObjectsd, keys: pred, min_size: 100}
    - {_target_: SaveImaged, keys: pred, output_dir: "@output_dir", output_ext: .png, output_postfix: seg,
       output_dtype: uint8, resample: false, print_log: false}
evaluator:
  _target_: SupervisedEvaluator
  device: cpu
  val_data_loader:
    _target_: DataLoader
    dataset:
      _target_: Dataset
      data: "$[{'image': path} for path in sorted(glob.glob(@dataset_dir + '/*'))]"
      transform: "@preprocessing"
  network: "@network_def"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers:
    - {_target_: CheckpointLoader, load_path: "$@bundle_root + '/models/model.pt'", load_dict: {model: "@network_def"}}
run: [$@evaluator.run()]

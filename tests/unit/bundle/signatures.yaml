# The keywords that stored configs may pass to each component, and the fields of their plan.
# Add new components and new optional keywords. Any other change requires a migration in evseg/bundle/migrate.py.
evseg.bundle.CalibrationWorkflow:
  required: [running_config, output_dir, calibrator, split]
  optional: [parent_manifest, overwrite, members]
evseg.bundle.TrainingWorkflow:
  required: [running_config, output_dir, trainer, network, history, calibrator, plan, split]
  optional: [parent_manifest, overwrite, half_weights, cross_validation]
evseg.bundle.CrossValidation:
  required: [running_config, folds, split, seed, parent_manifest, data, plan, inferer, training_inferer, scores]
  optional: [distillation_weight]
evseg.bundle.add_novelty_output:
  required: [network, bundle_root]
evseg.bundle.compute_run_identity:
  required: [running_config]
evseg.bundle.calibrate_external_bundle:
  required: [bundle_dir]
evseg.bundle.get_external_component:
  required: [bundle, config_id]
evseg.bundle.load_external_bundle:
  required: [bundle_root]
evseg.bundle.ExternalPreprocessd:
  required: [keys, bundle, plan]
  optional: [pixel_size]
evseg.bundle.ExternalPostprocessd:
  required: [keys, activations]
evseg.bundle.get_model_name:
  required: [bundle_root]
  optional: [ensemble]
evseg.bundle.initialize: {}
evseg.bundle.initialize_network:
  required: [network, device]
  optional: [pretrained, frozen_layers, start_from]
evseg.bundle.load_calibration:
  required: [bundle_root]
  optional: [inferer, ensemble, precision]
evseg.bundle.group_parameters:
  required: [network, learning_rate, pretrained]
evseg.bundle.allows_convnext_encoder:
  required: [running_config]
evseg.bundle.allows_pretrained_encoder:
  required: [running_config]
evseg.bundle.load_inherited_plan:
  required: [start_from, output_dir, overwrite]
evseg.bundle.resolve_preset:
  required: [device]
  optional: [name, inherited_plan]
evseg.bundle.load_members:
  required: [network, bundle_root, split, data, plan]
evseg.bundle.load_network:
  required: [network, bundle_root, device]
  optional: [ensemble]
evseg.bundle.resolve_device:
  optional: [name]
evseg.bundle.run_comparison: {}
evseg.bundle.select_backend:
  required: [network, bundle_root, precision]
evseg.calibration.Calibrator:
  required: [network, inferer, head, validation]
  optional: [review, review_level, in_distribution, density_fitter, balance]
evseg.calibration.DensityFitter:
  required: [data, split, plan]
evseg.control.Annealed:
  optional: [kl_weight, ramp_epochs]
evseg.control.Controller:
  required: [kl_weight]
  optional: [ramp]
evseg.control.PairedController:
  required: [classes]
  optional: [kl_weight, decisions, reward, features, kl_bounds, prior_bounds, max_noise_rate, ramp, learning_rate, seed]
evseg.control.PaperController:
  required: [classes]
  optional: [kl_weight, interval, reward, delta, features, kl_bounds, prior_bounds, action_std, learning_rate,
    seed]
evseg.control.Reward:
  optional: [accuracy, ece, mue, nll, vacuity]
evseg.control.SurrogateController:
  required: [classes]
  optional: [kl_weight, decisions, actions, reward, features, kl_bounds, prior_bounds, ramp, learning_rate,
    seed]
evseg.curation.AuditWorkflow:
  required: [output_dir, assignment, data, network, inferer, head, calibration, plan]
  optional: [overwrite]
evseg.curation.SelectionWorkflow:
  required: [output_dir, count, dataloader, network, inferer, head, calibration, plan, manifest]
  optional: [overwrite]
evseg.curation.assign_audit_models:
  required: [cases, bundle_root]
  optional: [skip_trained]
evseg.data.CachedCaseDataset:
  required: [split, preprocessing, plan]
  optional: [mask_encoding, roles, device, cache_gb, scratch_directory, instances, cores, core_margin]
evseg.data.FullImageLoader:
  required: [dataset, plan]
  optional: [batch_size, shuffle]
evseg.data.InferenceLoader:
  required: [dataset, preprocessing]
  optional: [batch_size]
evseg.data.RandomPatchLoader:
  required: [dataset, plan, steps_per_epoch]
  optional: [seed, spatial_augmentation, augmentations]
evseg.data.ShuffledImageLoader:
  required: [dataset, plan, batch_size]
  optional: [device, seed, augmentations, outliers, steps_per_epoch]
evseg.data.add_class_names:
  required: [statistics, dataset_dir]
  optional: [mask_kind, ignore_value, instances]
evseg.data.add_label_noise:
  required: [images, fraction]
  optional: [seed]
evseg.data.align_classes:
  required: [images, plan]
evseg.data.apply_white_level:
  required: [images, plan]
evseg.data.compute_case_statistics:
  required: [cases]
evseg.data.count_classes:
  required: [images]
  optional: [enabled]
evseg.data.create_classification_plan:
  required: [images]
evseg.data.create_plan:
  required: [statistics, split, dataset_dir]
  optional: [spatial_dims, mask_kind, ignore_value, pixel_size, preset, allows_pretrained, allows_convnext, inherited_plan]
evseg.data.find_inputs:
  required: [dataset_dir]
  optional: [output_dir, channels, spatial_dims, image_pattern]
evseg.data.find_labeled_cases:
  required: [dataset_dir]
  optional: [image_pattern, label_pattern, roi_pattern, skip_unpaired, patient_column, segments, reviewed]
evseg.data.list_image_cases:
  required: [images]
evseg.data.load_ood_images:
  required: [ood_dir, channels, size]
  optional: [white_level]
evseg.data.load_split_manifest:
  required: [bundle_root]
evseg.data.read_cifar10:
  required: [dataset_dir]
  optional: [url, checksums]
evseg.data.read_class_directories:
  required: [dataset_dir]
  optional: [size]
evseg.data.read_mnist:
  required: [dataset_dir]
  optional: [url, checksums]
evseg.data.read_svhn:
  required: [dataset_dir]
  optional: [url, checksums]
evseg.data.resolve_mask_encoding:
  required: [split, plan, dataset_dir]
  optional: [mask_kind, ignore_value, statistics]
evseg.data.select_calibration_cases:
  required: [cases, manifest]
  optional: [seed, review, min_review_cases]
evseg.data.select_evaluation_cases:
  required: [cases, manifest]
evseg.data.select_subset:
  required: [data, split, roles]
evseg.data.split_cases:
  required: [cases]
  optional: [seed, validation, review, test, max_validation, by_patient, resplit, drop_duplicates, class_counts,
    min_review_cases, parent_manifest]
evseg.engines.Evaluator:
  required: [device, val_data_loader, network]
  optional: [inferer, key_val_metric, postprocessing, val_handlers]
evseg.engines.Muon:
  required: [params]
  optional: [lr, weight_decay, fused]
evseg.engines.Trainer:
  required: [device, max_epochs, train_data_loader, network, optimizer, loss_function]
  optional: [cuda_graph, inferer, train_handlers]
evseg.handlers.Accuracy:
  optional: [head, output_transform, ignore_index]
evseg.handlers.ClassificationExportHandler:
  required: [output_dir, dataloader, plan, head, calibration]
  optional: [run_identity, overwrite]
evseg.handlers.ControllerHandler:
  required: [controller, loss, network]
  optional: [validation, inferer, batches]
evseg.handlers.ExportHandler:
  required: [output_dir, dataloader, plan, head, calibration]
  optional: [pixel_size, slides, separate, model_name, formats, run_identity, overwrite]
evseg.handlers.History:
  required: [output_dir, loss, controller, classes]
  optional: [validator]
evseg.handlers.LinearSchedule:
  required: [optimizer]
  optional: [warmup, final]
evseg.handlers.MeanIoU:
  optional: [head, output_transform, ignore_index]
evseg.handlers.MetricsHandler:
  required: [head, metrics]
  optional: [scaling, key, ignore_index, intervals]
evseg.handlers.OodHandler:
  required: [scores, batches, inferer, threshold]
evseg.handlers.ProgressBar:
  optional: [title]
evseg.handlers.Resume:
  required: [output_dir, parts]
  optional: [every]
evseg.handlers.ScoreWriter:
  required: [output_dir, scores]
  optional: [split, overwrite]
evseg.handlers.create_tensorboard_handler:
  required: [output_dir]
  optional: [enabled]
evseg.inferers.FlipSlidingWindowInferer:
  optional: [roi_size, max_single_pass_pixels, flips, zooms, precision, supports_flips]
evseg.inferers.WholeSlideInferer:
  optional: [block]
evseg.losses.CoreLoss:
  required: [classes]
  optional: [weight, seam_weight]
evseg.losses.DigammaFit: {}
evseg.losses.EvidentialLoss:
  required: [head]
  optional: [fit, kl, kl_weight, dice_weight, ignore_label, kl_pixels, class_counts, discount_prior,
    recover_evidence, noise_rate]
evseg.losses.LogFit: {}
evseg.losses.MaskedKL: {}
evseg.losses.OutlierLoss:
  required: [classes]
  optional: [weight]
evseg.losses.RedFit: {}
evseg.losses.SquaredErrorFit: {}
evseg.losses.add_core_loss:
  required: [classes, enabled]
  optional: [weight, seam_weight]
evseg.metrics.CalibrationError:
  optional: [bins]
evseg.metrics.ClassAccuracy:
  optional: [class_keys]
evseg.metrics.ErrorRanking:
  optional: [threshold, top]
evseg.metrics.FailureRanking:
  optional: [detector, quality]
evseg.metrics.Foreground:
  required: [metrics]
evseg.metrics.ObjectScores:
  required: [separate]
  optional: [class_keys]
evseg.metrics.Overlap:
  optional: [class_keys]
evseg.metrics.Predictions:
  optional: [class_keys]
evseg.metrics.ProperScores: {}
evseg.metrics.RegionScores:
  required: [plan]
  optional: [tolerance]
evseg.metrics.ReviewScores:
  required: [review]
  optional: [quality]
evseg.metrics.SizeScores:
  required: [calibration]
  optional: [class_keys]
evseg.metrics.SurfaceScores:
  optional: [class_keys, tolerance]
evseg.networks.ConvNet:
  required: [in_channels, out_channels]
  optional: [widths]
evseg.networks.EvidentialHead:
  optional: [activation, classes, max_extra_channels]
evseg.networks.ResNetUNet:
  required: [in_channels, out_channels]
  optional: [widths, decoder_widths, supervision_heads]
evseg.networks.ConvNeXtUNet:
  required: [in_channels, out_channels]
  optional: [widths, depths, decoder_widths, supervision_heads]
evseg.networks.SliceResNetUNet:
  required: [slice_axis]
evseg.networks.DeepSupervisionDynUNet:
  optional: [supervision_heads]
evseg.networks.SoftmaxHead:
  optional: [classes, max_extra_channels]
evseg.networks.build_network:
  required: [plan]
evseg.plan.MaskEncoding:
  optional: [kind, values, ignore, threshold, segments]
evseg.plan.Plan:
  required: [channels, class_names, mean, std, patch]
  optional: [preset, slice_axis, image_size, epochs, steps_per_epoch,
    task, spatial_dims, class_values, masks, grayscale, intensity, white_level, clip, spacing,
    scale, batch_size, strides, architecture, mirror, foreground, learning_rate]
evseg.transforms.EvidentialActivationsd:
  required: [keys]
  optional: [head, calibration, plan, image_key]
evseg.transforms.LoadScand:
  required: [keys]
  optional: [allow_missing_keys]
evseg.transforms.Preprocessd:
  required: [keys, plan]
  optional: [pixel_size, allow_missing_keys]
evseg.transforms.RandAffineElasticGrid:
  optional: [degrees, zoom, stretch, elastic, flips]
evseg.transforms.RandBatchAffine:
  optional: [shift, mirror, degrees, zoom, prob]
evseg.transforms.RandColorJitter:
  optional: [strength]
evseg.transforms.RandCutout:
  optional: [size]
evseg.transforms.RandStainJitter:
  required: [mean, std]
  optional: [strength]
evseg.transforms.SeparateInstances:
  optional: [threshold, min_core_area, fill_holes, min_object_area]
evseg.transforms.SeparateInstancesd:
  required: [keys]
  optional: [separate]
evseg.transforms.build_intensity_augmentations:
  required: [plan]
evseg.transforms.build_spatial_augmentation:
  required: [plan]

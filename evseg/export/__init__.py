"""File writers: maps, overlays, GeoJSON, DICOM SEG, OME-TIFF, ONNX, plots, the worklist and the report."""

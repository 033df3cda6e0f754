"""File readers: images, volumes, DICOM series, slides, masks and tables, as arrays with metadata."""

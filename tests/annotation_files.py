"""Generates label files as QuPath, 3D Slicer and treatment planning systems write them."""

import json

import nrrd
import numpy as np
import pydicom
import shapely
from dicom_files import create_item


def create_feature(geometry, classification=None, **properties):
    """``geometry`` is a shapely geometry, or a box's left, top, right and bottom."""
    geometry = shapely.box(*geometry) if isinstance(geometry, tuple) else geometry
    if classification is not None:
        is_name = isinstance(classification, str)
        properties["classification"] = {"name": classification, "color": [200, 0, 0]} if is_name else classification
    properties = {"objectType": "annotation"} | properties
    return {"type": "Feature", "geometry": json.loads(shapely.to_geojson(geometry)), "properties": properties}


def write_features(path, *features):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")
    return path


def write_slicer_segmentation(path, layers, segments, affine=None, offset=(0, 0, 0)):
    """``layers`` start at the voxel ``offset`` of the RAS ``affine``. A segment is its name, value and layer."""
    matrix = np.eye(4) if affine is None else np.diag([-1, -1, 1, 1]) @ affine
    is_layered = layers.ndim == 4
    header = {
        "space": "left-posterior-superior",
        "space directions": np.vstack([np.full((int(is_layered), 3), np.nan), matrix[:3, :3].T]),
        "space origin": matrix[:3] @ (*offset, 1),
        "kinds": ["list"] * is_layered + ["domain"] * 3,
        "Segmentation_ReferenceImageExtentOffset": " ".join(map(str, offset)),
    }
    for index, fields in enumerate(segments):
        header |= {
            f"Segment{index}_{key}": str(v) for key, v in zip(("Name", "LabelValue", "Layer"), fields, strict=True)
        }
    path.parent.mkdir(parents=True, exist_ok=True)
    nrrd.write(str(path), layers.astype(np.uint8), header)
    return path


def write_structure_set(path, image_path, contours_by_name, geometric_type="CLOSED_PLANAR"):
    """Each contour is a list of LPS points. The file refers to the series of ``image_path``."""
    image = pydicom.dcmread(image_path)
    study = create_item(RTReferencedSeriesSequence=[create_item(SeriesInstanceUID=image.SeriesInstanceUID)])
    dataset = create_item(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID=pydicom.uid.generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            create_item(FrameOfReferenceUID=image.FrameOfReferenceUID, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            create_item(ROINumber=number, ROIName=name) for number, name in enumerate(contours_by_name, 5)
        ],
        ROIContourSequence=[
            create_item(
                ReferencedROINumber=number,
                ContourSequence=[
                    create_item(
                        ContourGeometricType=geometric_type if len(points) > 1 else "POINT",
                        ContourData=np.ravel(points).astype(float).tolist(),
                    )
                    for points in contours
                ],
            )
            for number, contours in enumerate(contours_by_name.values(), 5)
        ],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)
    return path


def create_contour(rows, columns, height):
    """Return the rectangle around the pixel ranges ``rows`` and ``columns`` of ``write_series``'s default grid."""
    corners = shapely.get_coordinates(shapely.box(columns[0], rows[0], columns[1], rows[1]))[:-1]
    return np.column_stack([corners - 0.5 + (-2, -3), np.full(4, height)])

"""Generates DICOM files, and reads back a DICOM SEG after validating it."""

import shutil
import subprocess
import warnings

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

AXIAL = [1, 0, 0, 0, 1, 0]
SAGITTAL = [0, 1, 0, 0, 0, -1]
ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=1, bitspersample=16),
    uid.JPEGLossless: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=6, bitspersample=16),
    uid.JPEGExtended12Bit: lambda pixels: imagecodecs.jpeg8_encode(pixels, 100, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True),
    uid.HTJ2KLossless: lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True),
}


def create_item(**attributes):
    """Return a dataset with the ``attributes`` that are not None."""
    item = pydicom.Dataset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some tests write invalid values
        item.update({keyword: value for keyword, value in attributes.items() if value is not None})
    return item


def create_series_uids():
    return {key: uid.generate_uid() for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}


def write_instance(path, pixels, photometric="MONOCHROME2", syntax=uid.ExplicitVRLittleEndian, **attributes):
    defaults = {"SOPClassUID": uid.CTImageStorage, "SOPInstanceUID": uid.generate_uid(), "Modality": "CT"}
    dataset = create_item(**create_series_uids() | defaults | attributes)
    bit_depth = attributes.get("BitsStored", 8 * pixels.itemsize)
    dataset.set_pixel_data(pixels, photometric, bit_depth, generate_instance_uid=False)
    if syntax in ENCODERS:
        dataset.PixelData = encapsulate([ENCODERS[syntax](np.ascontiguousarray(pixels).view(np.uint16))])
        dataset["PixelData"].VR = "OB"
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def get_tilted_orientation(degrees):
    return [1, 0, 0, 0, round(np.cos(np.radians(degrees)), 8), round(-np.sin(np.radians(degrees)), 8)]


def get_positions(heights):
    return [[-2, -3, height] for height in heights]


def write_series(directory, slices, positions=None, prefix="IM", **attributes):
    """Write ``(slice, row, column)``, with names out of slice order. A callable attribute gets the slice index."""
    positions = get_positions(range(len(slices))) if positions is None else positions
    defaults = {"ImageOrientationPatient": AXIAL, "PixelSpacing": [1, 1], "SliceThickness": 1}
    attributes = create_series_uids() | defaults | {"InstanceNumber": lambda index: index + 1} | attributes
    return [
        write_instance(
            directory / f"{prefix}{index * 7 % 101}",
            pixels,
            ImagePositionPatient=[float(value) for value in positions[index]],
            **{keyword: value(index) if callable(value) else value for keyword, value in attributes.items()},
        )
        for index, pixels in enumerate(slices)
    ]


def write_enhanced(path, frames, positions, orientation=AXIAL, echo_times=None, **attributes):
    """Write an enhanced CT file whose frames each have their index as RescaleIntercept."""
    per_frame = [
        create_item(
            PlanePositionSequence=[create_item(ImagePositionPatient=position)],
            PlaneOrientationSequence=[create_item(ImageOrientationPatient=orientation)],
            PixelValueTransformationSequence=[create_item(RescaleSlope=1, RescaleIntercept=index)],
            MREchoSequence=echo_times and [create_item(EffectiveEchoTime=echo_times[index])],
        )
        for index, position in enumerate(positions)
    ]
    return write_instance(
        path,
        (frames - np.arange(len(frames))[:, None, None]).astype(np.int16),
        SOPClassUID=uid.EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=[create_item(PixelMeasuresSequence=[create_item(PixelSpacing=[1, 1])])],
        PerFrameFunctionalGroupsSequence=per_frame,
        **attributes,
    )


def write_slide_level(path, pixels, series_uids, pixel_size, flavor="VOLUME", tile_size=32):
    """Write one level of a slide. ``pixel_size`` is in millimetres; the sides must be multiples of ``tile_size``."""
    height, width, _ = pixels.shape
    tiles = pixels.reshape(height // tile_size, tile_size, -1, tile_size, 3).swapaxes(1, 2)
    measures = create_item(PixelMeasuresSequence=[create_item(PixelSpacing=[pixel_size] * 2)])
    return write_instance(
        path,
        tiles.reshape(-1, tile_size, tile_size, 3),
        "RGB",
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        Modality="SM",
        ImageType=["ORIGINAL", "PRIMARY", flavor, "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixRows=height,
        TotalPixelMatrixColumns=width,
        SharedFunctionalGroupsSequence=[measures],
        **series_uids,
    )


def read_valid_seg(path, kind="Segmentation"):
    """Return a DICOM object of this ``kind`` in which ``dciodvfy``, if it is installed, finds no error."""
    if shutil.which("dciodvfy"):
        report = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr
        assert kind in report
        assert [line for line in report.splitlines() if "Error" in line] == []
    return pydicom.dcmread(path)


def decode_seg(segmentation):
    """Return the segment numbers of each source frame that has any, by its SOPInstanceUID and frame number."""
    planes = {}
    shared = segmentation.SharedFunctionalGroupsSequence[0]
    frames = segmentation.pixel_array.reshape(-1, segmentation.Rows, segmentation.Columns)
    for frame, groups in zip(frames, segmentation.PerFrameFunctionalGroupsSequence, strict=True):
        source = groups.DerivationImageSequence[0].SourceImageSequence[0]
        (segment,) = groups.get("SegmentIdentificationSequence") or shared.SegmentIdentificationSequence
        key = (source.ReferencedSOPInstanceUID, source.get("ReferencedFrameNumber"))
        planes[key] = planes.get(key, 0) + frame * segment.ReferencedSegmentNumber
    return planes

"""DICOM files. All are pydicom's own test files, or edited copies of them."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from classifiers.data import ImageDataset
from classifiers.data.datasets.intensity import choose_range, sample_extents
from classifiers.data.images import open_picture, read_image
from classifiers.runtime.images import dicom_file, general, memory
from classifiers.utils.errors import UnreadableImage, UserError
from tests.helpers import error_between, succeeds, write

pydicom = pytest.importorskip("pydicom")
pixels = pydicom.pixels
# Not `get_testdata_file`, which downloads the files that the package lacks.
FILES = Path(pydicom.__file__).parent / "data/test_files"


def edited(name="CT_small.dcm", values=None, **tags):
    """The bytes of a test file with other tags or pixels. A tag that is None is removed."""
    dataset = pydicom.dcmread(FILES / name)
    if values is not None:
        dataset.set_pixel_data(values, dataset.PhotometricInterpretation, 8 * values.itemsize)
    for keyword, value in tags.items():
        dataset.pop(keyword, None)
        if value is not None:
            setattr(dataset, keyword, value)
    dataset.save_as(stream := io.BytesIO())
    return stream.getvalue()


def grey(data, intensity_range=None):
    return open_picture(data).ranged(intensity_range).upright()[:, :, 0]


def stretched(values, low, high):
    return ((values.astype(float) - low) / (high - low)).clip(0, 1) * 255


def as_pydicom_shows(data):
    dataset = pydicom.dcmread(io.BytesIO(data))
    values = pixels.apply_modality_lut(dataset.pixel_array, dataset)
    ends = pixels.apply_voi_lut(np.array([-30_000, 30_000]), dataset)
    return stretched(pixels.apply_voi_lut(values, dataset), *ends)


def lookup_table(first, entries):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "SS", [len(entries), first, 16])
    table.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [table]


STORED = pydicom.dcmread(FILES / "CT_small.dcm").pixel_array
HOUNSFIELD = STORED - 1024
SOFT_TISSUE = {"WindowCenter": 40, "WindowWidth": 400}
CURVE = (np.linspace(0, 1, 1000) ** 2 * 65535).round()


@pytest.mark.parametrize(
    "name, tags",
    [
        ("MR_small.dcm", {}),
        ("693_J2KI.dcm", {}),
        ("examples_overlay.dcm", {}),  # two windows
        ("CT_small.dcm", SOFT_TISSUE),
        ("CT_small.dcm", SOFT_TISSUE | {"RescaleSlope": 0.5, "RescaleIntercept": -400}),
        ("CT_small.dcm", SOFT_TISSUE | {"VOILUTFunction": "SIGMOID"}),
        ("CT_small.dcm", {"WindowCenter": 40, "WindowWidth": 4, "VOILUTFunction": "LINEAR_EXACT"}),
        ("MR_small.dcm", {"VOILUTSequence": lookup_table(200, CURVE)}),
        ("MR_small.dcm", {"ModalityLUTSequence": lookup_table(100, np.arange(2000) // 2)}),
        ("image_dfl.dcm", {"WindowCenter": 100, "WindowWidth": 80}),  # 8 bits, deflated
    ],
)
def test_the_rescale_and_the_window_agree_with_pydicom(name, tags):
    data = edited(name, **tags)
    expected = as_pydicom_shows(data)
    assert expected.std() > 10
    assert error_between(grey(data), expected).max() <= 0.51


def test_an_enhanced_file_has_its_rescale_and_window_in_groups_of_tags():
    rescale, window, group = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
    rescale.update({"RescaleSlope": 1, "RescaleIntercept": -1024})
    window.update(SOFT_TISSUE)
    group.PixelValueTransformationSequence, group.FrameVOILUTSequence = [rescale], [window]
    data = edited(RescaleIntercept=None, SharedFunctionalGroupsSequence=[group])
    assert np.array_equal(grey(data), grey(edited(**SOFT_TISSUE)))


@pytest.mark.parametrize("span", [None, (0, 900), "image"])
@pytest.mark.parametrize("name", ["CT_small.dcm", "MR_small.dcm", "image_dfl.dcm"])
def test_monochrome1_is_inverted_last(name, span):
    inverted = edited(name, PhotometricInterpretation="MONOCHROME1", PresentationLUTShape="INVERSE")
    assert error_between(grey(inverted, span), 255 - grey(edited(name), span)).max() <= 1


def test_a_range_is_in_rescaled_units_and_replaces_the_window():
    data = edited(**SOFT_TISSUE, VOILUTFunction="SIGMOID")
    assert error_between(grey(data, (-500, 900)), stretched(HOUNSFIELD, -500, 900)).max() <= 0.51


def test_without_a_window_the_values_fill_the_range_and_padding_does_not_count():
    padded = STORED.copy()
    padded[0, 0] = -2000  # the file's PixelPaddingValue
    expected = stretched(STORED, STORED.min(), STORED.max())
    expected[0, 0] = 0
    assert error_between(grey(edited(values=padded)), expected).max() <= 0.51


@pytest.mark.parametrize("form", ["RLE", "bigendian", "implicit", "jp2klossless", "padded"])
def test_each_encoding_gives_the_same_picture(form):
    expected = read_image(FILES / "MR_small.dcm")
    assert np.array_equal(read_image(FILES / f"MR_small_{form}.dcm"), expected)


def test_a_file_without_the_preamble():
    data = (FILES / "MR_small_implicit.dcm").read_bytes()
    for start in (132, data.index(b"\x08\0\x08\0")):  # with and without the group of file tags
        assert np.array_equal(grey(data[start:]), grey(data))


@pytest.mark.parametrize(
    "name", ["SC_rgb_rle_16bit", "SC_rgb_jpeg_dcmtk", "SC_ybr_full_422_uncompressed"]
)
def test_colour_becomes_8_bit_rgb(name):
    expected = pydicom.dcmread(FILES / "SC_rgb_rle.dcm").pixel_array
    assert error_between(read_image(FILES / f"{name}.dcm"), expected).mean() < 2


def test_a_palette_is_applied():
    dataset = pydicom.dcmread(file := FILES / "examples_palette.dcm")
    expected = pixels.apply_color_lut(dataset.pixel_array, dataset) / 257
    assert error_between(read_image(file), expected).max() <= 1


@pytest.mark.parametrize(
    "name, tags, reason",
    [
        ("rtplan.dcm", {}, "without pixels"),
        ("rtdose.dcm", {}, "15 frames"),
        ("MR_truncated.dcm", {}, "damaged or truncated"),
        ("CT_small.dcm", {"Rows": 60_000, "Columns": 60_000}, f"{general.MAX_PIXELS:,} pixels"),
        ("MR_small_jp2klossless.dcm", {"Rows": 2}, "disagree on its size"),
    ],
)
def test_what_is_not_one_image_is_explained(name, tags, reason):
    with pytest.raises(UnreadableImage, match=reason):
        open_picture(edited(name, **tags))


def test_a_deflated_file_has_a_limit(monkeypatch):
    monkeypatch.setattr(memory, "ALLOWANCE", 100_000)
    with pytest.raises(UnreadableImage, match="inflate to more than"):
        read_image(FILES / "image_dfl.dcm")


@pytest.mark.parametrize("name", ["MR_small_jpeg_ls_lossless.dcm", "JPGExtended.dcm"])
def test_a_missing_plugin_is_named(name):
    if set(pixels.get_decoder(pydicom.uid.JPEGLSLossless).available_plugins):
        pytest.skip("a plugin is installed")
    with pytest.raises(UnreadableImage, match="pip install pylibjpeg"):
        read_image(FILES / name)


def test_without_pydicom_the_extra_is_named(tmp_path, monkeypatch):
    for name in ("a/0.dcm", "b/0.dcm"):
        write(tmp_path / name, edited())
    dicom_file._pydicom.cache_clear()
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match=r"0\.dcm: DICOM needs .*\[dicom\]"):
        ImageDataset(tmp_path)


def write_scans(root, *tags):
    for number in range(4):
        values = STORED + np.int16(number)
        data = edited(values=values, PatientID=f"P{number}", **tags[number % len(tags)])
        write(root / "ab"[number // 2] / f"{number}.dcm", data)
    return root


def chosen_range(root):
    return choose_range(list(sample_extents(ImageDataset(root, "all")).values()))


def test_training_keeps_the_windows_or_else_takes_one_range_from_the_data(tmp_path):
    assert chosen_range(write_scans(tmp_path / "windows", SOFT_TISSUE)) is None
    low, high = chosen_range(write_scans(tmp_path / "none", {}))
    assert -1200 < low < HOUNSFIELD.min() and HOUNSFIELD.max() < high < 1500
    depths = [{"Modality": "CR", "BitsStored": bits, "HighBit": bits - 1} for bits in (14, 16)]
    assert chosen_range(write_scans(tmp_path / "depths", *depths)) is None


@pytest.mark.parametrize(
    "tags",
    [
        SOFT_TISSUE | {"PhotometricInterpretation": "MONOCHROME1"},
        {"VOILUTSequence": lookup_table(-500, CURVE)},
    ],
)
def test_a_resized_pack_looks_the_same_and_names_no_patient(tmp_path, tags):
    root = write_scans(tmp_path / "data", tags)
    succeeds("pack", root, tmp_path / "pack", "--short-side", 64)
    source, pack = ImageDataset(root, "all"), ImageDataset(tmp_path / "pack", "all")
    assert b"CompressedSamples" in source.read(0) and b"CompressedSamples" not in pack.read(0)
    for span in (None, (-1000, 1000)):
        halved = Image.fromarray(grey(source.read(0), span)).resize((64, 64), Image.BICUBIC)
        assert error_between(grey(pack.read(0), span), halved).mean() < 1.5  # it clips last

"""Which files of a folder count as images, by their names."""

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".jpe", ".jfif", ".mpo", ".gif", ".bmp", ".tif", ".tiff"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".jp2", *DICOM_SUFFIXES),
)
# Never opened to look for an image. Camera raw files look like TIFFs, but give only a thumbnail.
OTHER_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".json", ".xml", ".xmp", ".md", ".tar", ".gz", ".zip"),
    *(".dng", ".cr2", ".nef", ".arw"),
)
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "icon\r"),
    *("$recycle.bin", "system volume information", "lost+found", "dicomdir"),
}


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES

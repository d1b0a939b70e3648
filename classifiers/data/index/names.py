"""The normal form in which the names of classes and files are compared."""

import unicodedata


def class_name(text: str) -> str:
    """Normalises to Unicode NFC. macOS stores "é" as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", text)

"""Finds out what kind of dataset a URL holds, in a few requests whatever its size."""

import contextlib
import hashlib
import re
import shlex
from dataclasses import dataclass

from classifiers.data.storage.pack import INDEX_NAME, STAGING_NAME
from classifiers.data.storage.remote.refusals import Busy, Missing, Refused, Slow
from classifiers.data.storage.remote.store import Object, Store
from classifiers.data.storage.remote.web import WebStore
from classifiers.runtime.images.file_names import IMAGE_SUFFIXES, is_hidden
from classifiers.utils.errors import UserError, require, some_of
from classifiers.utils.links import is_link, split_query

_CONTAINERS = (".parquet", ".tar")
_NOTES = (".md", ".json")  # which may describe them
_ZIP = re.compile(r".*?\.zip(?=/|\Z)", re.IGNORECASE)
# The bytes that mark a kind of file, and where they stand in it.
_SIGNATURES = {".zip": (b"PK\x03\x04", 0), ".parquet": (b"PAR1", 0), ".tar": (b"ustar", 257)}
_SIGNATURES |= {".jpg": (b"\xff\xd8\xff", 0), ".png": (b"\x89PNG", 0), ".webp": (b"WEBP", 8)}
# Past any of these, a folder is taken for one of loose images.
_MAX_IMAGES, _MAX_FOLDERS, _MAX_SECONDS = 20, 50, 10


class LooseInStore(UserError):
    def __init__(self, url: str, finding: str = "holds loose images") -> None:
        address = split_query(url)[0].removesuffix(".csv")
        packed = re.sub(r"(://[^/]+)$", r"\1/images", address) + "-pack"
        if is_link(url) or packed.startswith(f"{url}/"):
            packed = f"./{packed.rpartition('/')[2]}"
        super().__init__(
            f"{url} {finding}, and only packs, zips, tar shards and Parquet files are fetched from "
            "a store. Pack it once, with any keys that say how it is read, and give the pack:\n  "
            + shlex.join(["classifiers", "pack", url, packed])
        )


@dataclass(frozen=True)
class Survey:
    """The objects that make up a root, by their paths from `folder`. Of a pack, only its index.

    Attributes:
        file: the name that the one object gets, if `folder` is itself the link to it.
    """

    folder: str
    objects: dict[str, Object]
    file: str = ""

    @property
    def version(self) -> str | None:
        """None if the store tells nothing by which a change could be noticed."""
        if any(stored.size < 0 and not stored.mark for stored in self.objects.values()):
            return None
        return hashlib.sha256(ascii(sorted(self.objects.items())).encode()).hexdigest()[:16]

    def url_of(self, name: str) -> str:
        return self.folder if self.file else f"{self.folder}/{name}"


def outermost(url: str) -> str:
    """The zip that `url` is in, or else itself."""
    address, query = split_query(url)
    host = re.match(r"https?://[^/]*|", address)  # .zip is also a top-level domain
    inside = _ZIP.match(address, host.end() if host else 0)
    return address[: inside.end()] + query if inside else url


def survey(store: Store) -> Survey:
    url = store.address
    file = outermost(url)
    if file.lower().endswith((".zip", *_CONTAINERS, *IMAGE_SUFFIXES)):
        stored, (folder, _, name) = store.find(file), file.rpartition("/")
        if stored and not stored.is_folder:
            return Survey(folder, {name: stored})
    refusal = None
    if isinstance(store, WebStore):
        try:
            with contextlib.suppress(Missing):
                if download := _download_link(store):
                    return download
        except Busy:
            raise
        except Refused as error:
            refusal = error  # a server may refuse to list a pack's folder, and serve its files
    if index := store.find(file := f"{url}/{INDEX_NAME}"):
        return Survey(url, {INDEX_NAME: _identify_index(store, file, index)})
    if refusal:
        raise refusal
    try:
        objects = _containers(store)
    except Slow:
        raise LooseInStore(url, f"takes over {_MAX_SECONDS} s to list") from None
    for name, listed in objects.items():
        if listed.size < 0:  # a web server's listing has only names
            objects[name] = store.find(f"{url}/{name}") or listed
    return Survey(url, objects)


def _download_link(store: WebStore) -> Survey | None:
    """The file behind a link such as `/download?id=7`, whose kind only its first bytes tell."""
    preview = store.preview(store.address, again=True)
    for suffix, (signature, offset) in _SIGNATURES.items():
        if preview.start.startswith(signature, offset):
            names = (name for name in preview.names if name.isprintable() and len(name) <= 60)
            name = next((n for n in names if n.lower().endswith(suffix)), f"download{suffix}")
            return Survey(store.address, {name: preview.file}, name)
    store.close()
    return None


def _identify_index(store: Store, url: str, index: Object) -> Object:
    """An index ends in its own checksum, so a pack that is only uploaded again is the same."""
    if index.size >= 0 and store.has_ranges(url):
        ending = store.read(url, index.size - 4, index.size) if index.size > 4 else b""
        return Object(index.size, ending[-4:].hex())
    if index.mark:
        return index
    size, ending = 0, b""
    for chunk in store.stream(url):
        size, ending = size + len(chunk), (ending + chunk)[-4:]
    return Object(size, ending.hex())


def _containers(store: Store) -> dict[str, Object]:
    url, pending = store.address, [""]
    containers, others = dict[str, Object](), dict[str, Object]()
    images = folders = 0
    while pending:
        prefix, folders = pending.pop(), folders + 1
        listing = store.children(place := f"{url}/{prefix}".rstrip("/"), _MAX_SECONDS)
        require(INDEX_NAME not in listing, f"{url} holds a pack. Give that as the root: {place}")
        require(
            STAGING_NAME not in listing,
            f"{place} is an incomplete pack: packing was interrupted or is still running.",
        )
        for name, entry in listing.items():
            if is_hidden(name):
                continue
            if entry.is_folder:
                pending.append(f"{prefix}{name}/")
            else:
                images += name.lower().endswith(IMAGE_SUFFIXES)
                (containers if name.lower().endswith(_CONTAINERS) else others)[prefix + name] = (
                    entry
                )
        if images > len(containers) + _MAX_IMAGES or folders > len(containers) + _MAX_FOLDERS:
            raise LooseInStore(url)
    if containers and images <= len(containers):
        return containers | {name: own for name, own in others.items() if name.endswith(_NOTES)}
    zips = [f"{url}/{name}" for name in others if name.lower().endswith(".zip")]
    require(images or not zips, f"{url} is a folder. Give a zip itself: {some_of(zips, 3)}")
    if isinstance(store, WebStore) and not images:
        with contextlib.suppress(Missing):
            store.refuse_page(url)
    if others:
        raise LooseInStore(url)
    found_itself = store.find(url)
    if found_itself and not found_itself.is_folder:
        require(
            not url.lower().endswith((".gz", ".tgz", ".7z", ".rar")),
            f"{url} is an archive that is not read in place, as a zip is. Download and unpack it.",
        )
        raise LooseInStore(store.url, "is taken for a table of loose images")
    raise UserError(f"There is no dataset at {store.url}.")

"""What lies at a URL, found out in a few requests however many objects there are."""

import hashlib
import re
import shlex
from dataclasses import dataclass

from classifiers.data.sources.shards import INDEX_NAME, STAGING_NAME
from classifiers.data.sources.store import Object, Slow, Store
from classifiers.data.sources.walk import IMAGE_SUFFIXES, is_hidden
from classifiers.errors import UserError, require, some_of

_CONTAINERS = (".parquet", ".tar")
_NOTES = (".md", ".json")  # which may describe them
_ZIP = re.compile(r".*?\.zip(?=/|\Z)", re.IGNORECASE)
# Past any of these, a folder is taken for one of loose images.
_MAX_IMAGES, _MAX_FOLDERS, _MAX_SECONDS = 20, 50, 10


class LooseInStore(UserError):
    def __init__(self, url: str, finding: str = "holds loose images") -> None:
        packed = re.sub(r"(://[^/]+)$", r"\1/images", url.removesuffix(".csv")) + "-pack"
        packed = f"./{packed.rpartition('/')[2]}" if packed.startswith(f"{url}/") else packed
        super().__init__(
            f"{url} {finding}, and only packs, zips, tar shards and Parquet files are fetched from "
            "a store. Pack it once, with any keys that say how it is read, and give the pack:\n  "
            + shlex.join(["classifiers", "pack", url, packed])
        )


@dataclass(frozen=True)
class Survey:
    """The objects that make up a root, by their paths from `folder`. Of a pack, only its index."""

    folder: str
    objects: dict[str, Object]

    @property
    def version(self) -> str:
        return hashlib.sha256(ascii(sorted(self.objects.items())).encode()).hexdigest()[:16]


def outermost(url: str) -> str:
    """The zip that `url` is in, or else itself."""
    return inside[0] if (inside := _ZIP.match(url)) else url


def survey(store: Store) -> Survey:
    url = store.url
    file = outermost(url)
    if file.lower().endswith((".zip", *_CONTAINERS, *IMAGE_SUFFIXES)):
        found, (folder, _, name) = store.find(file), file.rpartition("/")
        if found and not found.is_folder:
            require(found.size >= 0, f"The server does not tell the size of {file}. Download it.")
            return Survey(folder, {name: found})
    if index := store.find(file := f"{url}/{INDEX_NAME}"):
        # It ends in its own checksum, so that a pack which is only uploaded again is the same.
        ending = store.read(file, index.size - 4, index.size) if index.size > 4 else b""
        return Survey(url, {INDEX_NAME: Object(index.size, ending[-4:].hex())})
    try:
        return Survey(url, _containers(store))
    except Slow:
        raise LooseInStore(url, f"takes over {_MAX_SECONDS} s to list") from None


def _containers(store: Store) -> dict[str, Object]:
    url, pending = store.url, [""]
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
        for name, found in listing.items():
            if is_hidden(name):
                continue
            if found.is_folder:
                pending.append(f"{prefix}{name}/")
            else:
                images += name.lower().endswith(IMAGE_SUFFIXES)
                (containers if name.lower().endswith(_CONTAINERS) else others)[prefix + name] = (
                    found
                )
        if images > len(containers) + _MAX_IMAGES or folders > len(containers) + _MAX_FOLDERS:
            raise LooseInStore(url)
    if containers and images <= len(containers):
        return containers | {name: own for name, own in others.items() if name.endswith(_NOTES)}
    zips = [f"{url}/{name}" for name in others if name.lower().endswith(".zip")]
    require(images or not zips, f"{url} is a folder. Give a zip itself: {some_of(zips, 3)}")
    if others:
        raise LooseInStore(url)
    found_itself = store.find(url)
    if found_itself and not found_itself.is_folder:
        require(
            not url.lower().endswith((".gz", ".tgz", ".7z", ".rar")),
            f"{url} is an archive that is not read in place, as a zip is. Download and unpack it.",
        )
        raise LooseInStore(url, "is taken for a table of loose images")
    raise UserError(f"There is no dataset at {url}.")

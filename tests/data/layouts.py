"""Writes the images of a split folder dataset again, in each layout, with the usual mess."""

import csv
import io
import json
import shutil
import tarfile
import unicodedata

import numpy as np
from scipy.io import savemat

from tests.helpers import write


def samples_of(clean):
    """(split, class, file), sorted."""
    return [(f.parts[-3], f.parts[-2], f) for f in sorted(clean.glob("*/*/*.jpg"))]


def copy(file, target):
    return write(target, file.read_bytes())


def litter(root):
    image = next(root.rglob("*.jpg"), None) or next(root.rglob("*.JPEG"))
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        for name in (".DS_Store", "._0001.jpg", "Thumbs.db", "desktop.ini"):
            write(folder / name, b"\0\5\26\7")
        copy(image, folder / ".ipynb_checkpoints/0001-checkpoint.jpg")
        copy(image, folder / "__MACOSX/rose/0001.jpg")
    write(root / "README.txt", "These photos are mine.\n")
    return root


def folders(clean, root):
    for number, (split, label, file) in enumerate(samples_of(clean)):
        name = unicodedata.normalize("NFD" if split == "val" else "NFC", label)
        folder = root / "unzipped" / {"train": "Training", "val": "VALID"}[split] / name
        # Nested under its own name, so that the order stays the same.
        target = (
            folder / [file.name, f"{file.stem}/a.JPG", f"{file.stem}.png", file.stem][number % 4]
        )
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(file) if number % 5 == 0 else shutil.copy(file, target)
    write(root / "unzipped/Training/aaa empty/notes.txt", "nothing yet")
    litter(root / "unzipped")
    return root


def _flat_val(clean, root):
    """Returns the validation labels by name."""
    labels = {}
    for split, label, file in samples_of(clean):
        name = f"ILSVRC2012_val_{len(labels) + 1:08d}"
        copy(file, root / (f"val/{name}.JPEG" if split == "val" else f"train/{label}/{file.name}"))
        labels |= {name: label} if split == "val" else {}
    return labels


def imagenet_with_a_list(clean, root):
    labels = _flat_val(clean, root)
    write(root / "val_map.txt", "".join(f"{name}.JPEG {label}\n" for name, label in labels.items()))
    return litter(root)


def imagenet_with_numbers(clean, root):
    labels = _flat_val(clean, root)
    classes = sorted(set(labels.values()))
    if classes[0].isdecimal():  # as the numbers are the names already
        classes = {label: label for label in classes}
    else:
        classes = {label: number for number, label in enumerate(classes)}
    write(
        root / "val.txt", "".join(f"{n}.JPEG {classes[label]}\r\n" for n, label in labels.items())
    )
    return litter(root)


def imagenet_with_the_devkit(clean, root):
    labels = _flat_val(clean, root)
    wnids = sorted(set(labels.values()), reverse=True)  # the devkit has an order of its own
    fields = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O")]
    savemat(
        meta := io.BytesIO(),
        {"synsets": np.array([(n + 1, w, "x") for n, w in enumerate(wnids)], fields)},
    )
    truth = "".join(f"{wnids.index(label) + 1}\n" for label in labels.values()).encode()
    with tarfile.open(root / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
        for name, data in (
            ("meta.mat", meta.getvalue()),
            ("ILSVRC2012_validation_ground_truth.txt", truth),
        ):
            member = tarfile.TarInfo(f"ILSVRC2012_devkit_t12/data/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return litter(root)


def kaggle(clean, root):
    labels = _flat_val(clean, root / "ILSVRC/Data/CLS-LOC")
    copy(samples_of(clean)[0][2], root / "ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG")
    rows = "".join(f"{name},{label} 1 2 3 4 {label} 5 6 7 8 \n" for name, label in labels.items())
    write(root / "LOC_val_solution.csv", f"ImageId,PredictionString\n{rows}")
    write(root / "LOC_synset_mapping.txt", "n01440764 tench, Tinca tinca\n")
    return litter(root)


def food101(clean, root):
    lists = {"train": [], "val": []}
    for split, label, file in samples_of(clean):
        copy(file, root / "images" / label / file.name)
        lists[split].append(f"{label}/{file.stem}\n")
    write(root / "meta/train.txt", "".join(lists["train"]))
    write(root / "meta/test.txt", "".join(lists["val"]))
    write(root / "meta/train.json", json.dumps({}))
    return litter(root)


def spreadsheet(clean, root):
    writer = csv.writer(text := io.StringIO(), delimiter=";")
    writer.writerows([["My photos", "", "", ""], [], ["Split", "File Name", "Notes", "LABEL "]])
    for number, (split, label, file) in enumerate(reversed(samples_of(clean))):
        copy(file, root / "photos" / file.name)
        writer.writerow([split.title(), f"photos\\{file.name}", "sharp; bright", label])
        if number % 50 == 7:
            writer.writerow(["", "", "", ""])
    write(root / "My labels.csv", text.getvalue().encode("utf-16"))
    return litter(root)


def a_table_for_each_split(clean, root):
    tables = {"train": "id\tbreed\n", "val": "id\tbreed\n"}
    for split, label, file in samples_of(clean):
        copy(file, root / split / file.name)
        tables[split] += f"{file.stem}\t{label}\n"
    for split, text in tables.items():
        write(root / f"{split}_labels.tsv", text.encode("utf-8-sig"))
    return litter(root)


def roboflow(clean, root):
    classes = sorted({label for _, label, _ in samples_of(clean)})
    tables = dict.fromkeys(["train", "valid"], ", ".join(["filename", *classes]) + "\n")
    for split, label, file in samples_of(clean):
        copy(file, root / (folder := split.replace("val", "valid")) / file.name)
        tables[folder] += ", ".join([file.name, *(str(int(c == label)) for c in classes)]) + "\n"
    for folder, text in tables.items():
        write(root / folder / "_classes.csv", text)
    return litter(root)


def a_list_from_another_machine(clean, root):
    lines = ""
    for split, label, file in samples_of(clean):
        copy(file, root / "all photos" / file.name)
        lines += f"C:\\Users\\me\\all photos\\{file.name} {label} {split}\r\n"
    litter(root)
    return write(root / "list.txt", lines)


LAYOUTS = [
    *(folders, imagenet_with_a_list, imagenet_with_numbers, imagenet_with_the_devkit, kaggle),
    *(food101, spreadsheet, a_table_for_each_split, roboflow, a_list_from_another_machine),
]

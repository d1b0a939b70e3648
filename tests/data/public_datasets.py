"""Public datasets in miniature: their folders and the form of their label files.

Each function writes one dataset with empty files for images. It returns the right reading, as
`(path, split, labels)` for each labelled image. The split is None where the publisher gives none.
"""

import itertools
import json

from scipy.io import savemat

from tests.data.reading import make
from tests.helpers import write


def lines(path, rows):
    write(path, "".join(f"{row}\n" for row in rows))


def with_images(root, truth):
    make(root, [path for path, _, _ in truth])
    return truth


def numbered(classes, splits=(None,), count=4):
    """`(number, split, class)` for `count` images of each class in each split."""
    images = itertools.product(splits, range(count), classes)
    return [(number, split, name) for number, (split, _, name) in enumerate(images, 1)]


def aircraft(root):
    """FGVC-Aircraft has lists of ids for three levels of labels, and lists without labels."""
    models = {
        "707-320": ("Boeing 707", "Boeing"),
        "727-200": ("Boeing 727", "Boeing"),
        "Cessna 172": ("Cessna 172", "Cessna"),
        "DC-9-30": ("DC-9", "McDonnell Douglas"),
    }
    images = [(f"{n * 7919:07}", *rest) for n, *rest in numbered(models, ["train", "val", "test"])]
    levels = {"variant": "variants", "family": "families", "manufacturer": "manufacturers"}
    for position, (level, plural) in enumerate(levels.items()):
        names = {variant: (variant, *above)[position] for variant, above in models.items()}
        lines(root / f"data/{plural}.txt", sorted(set(names.values())))
        for part in ("train", "val", "trainval", "test"):
            rows = [f"{name} {names[model]}" for name, split, model in images if split in part]
            lines(root / f"data/images_{level}_{part}.txt", rows)
    for part in ("train", "val", "test"):
        lines(root / f"data/images_{part}.txt", [n for n, split, _ in images if split == part])
    boxes = [f"{name} {n} {2 * n} {900 + n} {500 + n}" for n, (name, _, _) in enumerate(images)]
    lines(root / "data/images_box.txt", boxes)
    return with_images(root, [(f"data/images/{n}.jpg", split, [m]) for n, split, m in images])


def cassava(root):
    """Kaggle's Cassava Leaf Disease has a sample submission that looks like a table of labels."""
    images = [(f"{1000015157 + 977 * n}.jpg", label) for n, _, label in numbered("01234")]
    lines(root / "train.csv", ["image_id,label", *map(",".join, images)])
    lines(root / "sample_submission.csv", ["image_id,label", "2216849948.jpg,4"])
    diseases = dict(enumerate(["CBB", "CBSD", "CGM", "CMD", "Healthy"]))
    write(root / "label_num_to_disease_map.json", json.dumps(diseases))
    make(root, "test_images/2216849948.jpg train_tfrecords/ld_train00-1338.tfrec")
    return with_images(root, [(f"train_images/{name}", None, [label]) for name, label in images])


def deep_weeds(root):
    """DeepWeeds has one table of all images, beside three for each of five folds."""
    species = ["Chinee apple", "Lantana", "Negative"]
    images = [(f"20160928-1403{n:02}-0.jpg", label) for n, _, label in numbered(range(3), count=5)]
    rows = [f"{name},{label},{species[label]}" for name, label in images]
    lines(root / "labels/labels.csv", ["Filename,Label,Species", *rows])
    for fold, part in itertools.product(range(5), ["train", "val", "test"]):
        parts = ["test", "val", "train", "train", "train"]
        rows = [f"{a},{b}" for n, (a, b) in enumerate(images) if parts[(n + fold) % 5] == part]
        lines(root / f"labels/{part}_subset{fold}.csv", ["Filename,Label", *rows])
    return with_images(root, [(f"images/{name}", None, [str(label)]) for name, label in images])


def dtd(root):
    """Describable Textures has class folders, ten splits, and a list of further attributes."""
    classes = ["banded", "dotted", "woven"]
    images = [(f"{name}/{name}_{n:04}.jpg", name) for n, _, name in numbered(classes, count=6)]
    for number, (offset, part) in itertools.product(
        range(1, 11), enumerate(["train", "val", "test"])
    ):
        rows = [path for n, (path, _) in enumerate(images) if (n // 3 + number) % 3 == offset]
        lines(root / f"labels/{part}{number}.txt", rows)
    rows = [f"{path} {name} {'lined ' * (n % 5 == 0)}" for n, (path, name) in enumerate(images)]
    lines(root / "labels/labels_joint_anno.txt", rows)
    make(root, "imdb/imdb.mat")
    return with_images(root, [(f"images/{path}", None, [name]) for path, name in images])


def fairface(root):
    """FairFace has a table for each split, with three labels. Both splits number from 1."""
    truth = []
    for split in ("train", "val"):
        rows = ["file,age,gender,race,service_test"]
        for n, _, age in numbered(["3-9", "20-29", "more than 70"]):
            gender, race = ["Male", "Female"][n % 2], ["East Asian", "Indian", "White"][n // 5]
            rows.append(f"{split}/{n}.jpg,{age},{gender},{race},{n % 4 == 0}")
            truth.append((f"{split}/{n}.jpg", split, [age]))
        lines(root / f"fairface_label_{split}.csv", rows)
    return with_images(root, truth)


def flowers102(root):
    """Oxford's 102 flowers have their labels in a MATLAB file, and masks in another folder."""
    images = numbered([1, 2, 3])
    make(root, [f"segmim/segmim_{n:05}.jpg" for n, _, _ in images])
    savemat(root / "imagelabels.mat", {"labels": [label for _, _, label in images]})
    savemat(root / "setid.mat", {"trnid": [1, 2, 3], "valid": [4, 5, 6], "tstid": range(7, 13)})
    return with_images(root, [(f"jpg/image_{n:05}.jpg", None, [str(c)]) for n, _, c in images])


def gtsrb(root):
    """The German traffic signs have a table in each class's folder. File names repeat."""
    header, truth = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId", []

    def row(name, n, label):
        return f"{name};{30 + n};{31 + n};5;6;{25 + n};{26 + n};{label}"

    for label in range(3):
        folder = f"GTSRB/Final_Training/Images/{label:05}"
        names = [f"{n // 2:05}_{n % 2:05}.ppm" for n in range(4)]
        rows = [row(name, n, label) for n, name in enumerate(names)]
        lines(root / folder / f"GT-{label:05}.csv", [header, *rows])
        truth += [(f"{folder}/{name}", "train", [str(label)]) for name in names]
    tests = [(f"{n:05}.ppm", n, label) for n, _, label in numbered(range(3), count=2)]
    lines(root / "GT-final_test.csv", [header, *itertools.starmap(row, tests)])
    truth += [(f"GTSRB/Final_Test/Images/{name}", "test", [str(c)]) for name, _, c in tests]
    return with_images(root, truth)


def indoor67(root):
    """MIT's indoor scenes have class folders, and lists that put only some images in a split."""
    images = numbered(["gameroom", "kitchen", "winecellar"], ["train", "test", None])
    for part in ("train", "test"):
        rows = [f"{name}/int{n}.jpg" for n, split, name in images if split == part]
        lines(root / f"{part.title()}Images.txt", rows)
    return with_images(root, [(f"Images/{c}/int{n}.jpg", split, [c]) for n, split, c in images])


def isic2019(root):
    """ISIC 2019 has one-hot labels with an unused column, and a second table of other facts."""
    classes = ["MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC", "UNK"]
    labels, facts, truth = [], [], []
    for n, _, label in numbered(classes[:-1], count=3):
        name = f"ISIC_{n:07}{'_downsampled' * (n % 5 == 0)}"
        labels.append(",".join([name, *(str(float(other == label)) for other in classes)]))
        lesion, sex = f"BCN_{n // 2:07}" * (n > 4), ["female", "male", ""][n % 3]
        facts.append(
            f"{name},{30 + n % 7 * 5}.0,{['head/neck', 'palms/soles'][n % 2]},{lesion},{sex}"
        )
        truth.append((f"ISIC_2019_Training_Input/{name}.jpg", None, [label]))
    lines(root / "ISIC_2019_Training_GroundTruth.csv", [",".join(["image", *classes]), *labels])
    header = "image,age_approx,anatom_site_general,lesion_id,sex"
    lines(root / "ISIC_2019_Training_Metadata.csv", [header, *facts])
    return with_images(root, truth)


def mura(root):
    """MURA labels folders of X-rays, and its paths start with the dataset's own folder."""
    truth = []
    for first, folder, split in ((0, "train", "train"), (100, "valid", "val")):
        studies, paths = [], []
        for n, _, part in numbered(["XR_ELBOW", "XR_HAND", "XR_WRIST"]):
            finding = ["negative", "positive"][n % 2]
            study = f"{folder}/{part}/patient{first + n:05}/study{1 + (n > 9)}_{finding}/"
            studies.append(f"MURA-v1.1/{study},{n % 2}")
            paths += [f"MURA-v1.1/{study}image{view}.png" for view in (1, 2)]
            truth += [(f"{study}image{view}.png", split, [finding]) for view in (1, 2)]
        lines(root / f"{folder}_labeled_studies.csv", studies)
        lines(root / f"{folder}_image_paths.csv", paths)
    return with_images(root, truth)


def places365(root):
    """Places365 sorts its class folders by letter, and its lists' paths start with a slash."""
    classes = ["/a/airfield", "/a/apartment_building/outdoor", "/b/bakery/shop", "/b/bar"]
    lines(root / "categories_places365.txt", [f"{name} {n}" for n, name in enumerate(classes)])
    train = [(f"{name}/{n:08}.jpg", c) for c, name in enumerate(classes) for n in range(1, 5)]
    val = [(f"Places365_val_{n:08}.jpg", c) for n, _, c in numbered(range(4), count=2)]
    lines(root / "places365_train_standard.txt", [f"{path} {label}" for path, label in train])
    lines(root / "places365_val.txt", [f"{path} {label}" for path, label in val])
    truth = [(f"data_256{path}", "train", [str(label)]) for path, label in train]
    return with_images(root, truth + [(f"val_256/{path}", "val", [str(c)]) for path, c in val])


def planet(root):
    """Kaggle's Planet has tags that are separated by spaces, and ids without an extension."""
    tags = [
        "haze primary",
        "agriculture clear primary water",
        "clear primary",
        "agriculture clear habitation primary road",
        "haze primary water",
        "cloudy",
    ] * 3
    lines(
        root / "train_v2.csv", ["image_name,tags", *(f"train_{n},{t}" for n, t in enumerate(tags))]
    )
    rows = [f"test_{n},primary clear agriculture road water" for n in range(6)]
    lines(root / "sample_submission_v2.csv", ["image_name,tags", *rows])
    make(root, [f"test-jpg/test_{n}.jpg" for n in range(6)])
    truth = [(f"train-jpg/train_{n}.jpg", None, cell.split()) for n, cell in enumerate(tags)]
    return with_images(root, truth)

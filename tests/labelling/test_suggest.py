import itertools
import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import classifiers
from classifiers.data import ImageDataset
from classifiers.data.datasets.partly_labelled import PartlyLabelled
from classifiers.data.datasets.unlabelled import ImageFiles
from classifiers.labelling import guessing
from classifiers.labelling.picking import in_picking_order, weights_by_doubt
from tests.helpers import read_rows, refused, succeeds, write
from tests.labelling.colours import (  # noqa: F401
    COLOURS,
    colour_of,
    fill_in,
    network,
    write_colours,
)

TINY_RUN = "model.model.options.width=8", "dataloader.train.total_batch_size=4"


@pytest.fixture
def suggest(network, tmp_path):  # noqa: F811
    folder = write_colours(tmp_path / "photos")

    def call(number, **options):
        output = tmp_path / f"labels/round{number}.csv"
        return classifiers.suggest(folder, output=output, network=network, **options)

    return call


def test_the_picks_are_those_of_a_plain_greedy_search():
    torch.manual_seed(0)
    candidates, chosen, weights = torch.randn(600, 8), torch.randn(5, 8), torch.rand(600)
    units = F.normalize((every := torch.cat([candidates, chosen])) - every.mean(0))
    similarities, taken = units @ units[:600].T, list(range(600, 605))
    for _ in range(20):
        covered = torch.maximum(similarities[:600], similarities[taken].amax(0))
        taken.append(int((covered @ weights).argmax()))
    assert list(itertools.islice(in_picking_order(candidates, chosen, weights), 20)) == taken[5:]
    assert sorted(in_picking_order(torch.ones(7, 8), chosen[:0])) == list(range(7))


def test_doubt_counts_for_more_as_labels_accumulate():
    few, many = (weights_by_doubt(torch.tensor([0.9, 0.4, 0.7]), count) for count in (1, 100))
    assert few.argsort().tolist() == [0, 2, 1] and few[1] / few[0] < 1.2 < 5 < many[1] / many[0]


def test_rounds_add_up_to_a_dataset(suggest, tmp_path, monkeypatch):
    labels = tmp_path / "labels"
    first = suggest(1, count=6)
    assert set(map(colour_of, first.paths)) == set(COLOURS) and not first.scores
    assert read_rows(first) == [{"path": p, "label": "", "suggestion": ""} for p in first.paths]
    fill_in(first, lambda path: "" if path == first.paths[-1] else colour_of(path))

    reads, read = [], ImageFiles.open
    monkeypatch.setattr(ImageFiles, "open", lambda self, n: reads.append(n) or read(self, n))
    second = suggest(2, count=8, labelled=labels)
    assert len(set(reads)) < 16  # the picks and their neighbours. All features are cached
    assert second.suggestions == list(map(colour_of, second.paths))
    assert len(ImageDataset(labels, "all")) == 5  # a suggestion is no label
    fill_in(second)

    last = suggest(3, count=100, labelled=[first.table, second.table])
    assert sorted(first.paths + second.paths + last.paths) == sorted(
        map(str, tmp_path.glob("photos/*"))
    )
    assert last.scores[-1].num_labels == 10 and last.scores[-1].score > 0.8
    dataset = ImageDataset(labels, "all")
    names = [dataset.classes[label] for label in dataset.labels]
    assert names == [colour_of(dataset.path(n)) for n in range(13)]
    assert len(PartlyLabelled(dataset, tmp_path / "photos").added) == 36 - 13
    with pytest.raises(classifiers.UserError, match=r"an input|has been changed"):
        suggest(2, labelled=labels)


def test_no_copy_and_no_unreadable_image_is_picked(suggest, tmp_path):
    photos = tmp_path / "photos"
    for name in ("red 0", "green 0"):
        shutil.copy(photos / f"{name}.png", write(tmp_path / f"known/{name}/a.png", b""))
    Image.open(photos / "red 0.png").resize((48, 48)).save(photos / "red 0 smaller.jpg", quality=95)
    shutil.copy(photos / "blue 0.png", photos / "blue 0 again.png")
    write(photos / "cut.png", (photos / "blue 1.png").read_bytes()[:500])
    paths = suggest(1, count=100, labelled=tmp_path / "known").paths
    names = [" ".join(path.rpartition("/")[2].replace(".", " ").split()[:2]) for path in paths]
    assert len(set(names)) == len(names) == 34 and not {"red 0", "green 0", "cut png"} & set(names)


def test_a_large_folder_is_sampled(suggest):
    one, same, other = (suggest(1, count=5, sample=5, seed=seed).paths for seed in (0, 0, 1))
    assert one == same and set(one) != set(other)


def test_first_guesses_are_those_of_siglip(suggest, tmp_path, monkeypatch):
    import tokenizers
    import transformers

    words = {word: n for n, word in enumerate(["</s>", "a", "photo", "of", *COLOURS])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "</s>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="</s>")
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.SiglipConfig(
        text_config=sizes | dict(vocab_size=7, max_position_embeddings=5),
        vision_config=sizes | dict(image_size=64, patch_size=16),
    )
    torch.manual_seed(1)
    model = transformers.SiglipModel(config).eval()
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "siglip")
    monkeypatch.setattr(guessing, "MODEL", f"hf/{tmp_path}/siglip")

    result = suggest(1, count=12, classes="Red, green,blue")
    texts = tokenizer([f"a photo of a {name}" for name in COLOURS], return_tensors="pt")
    pixels = torch.tensor(np.stack([Image.open(path) for path in result.paths])).permute(0, 3, 1, 2)
    best = model(texts["input_ids"], pixels / 127.5 - 1).logits_per_image.argmax(1)
    assert result.suggestions == [["Red", "green", "blue"][n] for n in best]
    assert len(set(result.suggestions)) > 1 and not any(row["label"] for row in read_rows(result))


def test_mistakes_and_a_users_files(network, trained, tmp_path):  # noqa: F811
    folder, table = write_colours(tmp_path / "photos", (2, 2, 2)), tmp_path / "next.csv"
    command = "suggest", folder, "--network", network, "--output", table
    assert "does not exist" in refused("suggest", tmp_path / "absent")
    assert "2,000" in refused(*command, "--count", 2001)
    assert "only with a labelled" in refused(*command, "label_column=1")
    assert "no suspects.csv" in refused("review", tmp_path)
    for file in (table, table.with_suffix(".html")):
        write(file, "mine")
        assert "--overwrite" in refused(*command) and file.read_text() == "mine"
        file.unlink()
    assert "6 images" in succeeds(*command)
    fill_in(table)
    assert "still to be labelled" in refused(*command[:-1], tmp_path / "b.csv", "--labelled", table)


def test_a_cross_validation_of_several_labels_is_reviewed(tmp_path):
    files = sorted(write_colours(tmp_path / "photos", (4, 4, 4)).iterdir())
    rows = [f"{file},{colour_of(file)}{';dark' * (n % 2)}" for n, file in enumerate(files)]
    table, folds = write(tmp_path / "labels.csv", "\n".join(["path,label", *rows])), tmp_path / "cv"
    keys = f"dataloader.train.dataset.root={table}", f"train.output_dir={folds}", "train.max_iter=1"
    succeeds("cross-validate", "--config-file", "demo", "--folds", 2, *keys, *TINY_RUN)
    succeeds("review", folds)
    data = json.loads(re.search("const data = (.*);", (folds / "review.html").read_text())[1])
    assert data["multi"] and set(data["classes"]) == {*COLOURS, "dark"}
    current = {item["path"]: set(item["current"]) for item in data["items"]}
    assert current == {path: set(cell.split(";")) for path, cell in (r.split(",") for r in rows)}

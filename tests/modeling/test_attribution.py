"""The layer is found in any network, and its map is right and leaves no trace."""

import copy

import pytest
import torch
import yaml
from torch import nn

from classifiers.modeling import ClassificationNet, build_network
from classifiers.modeling.attribution import attribute
from classifiers.modeling.batch_norm_folding import fold_frozen_batch_norm
from classifiers.modeling.gradient_checkpointing import checkpoint_gradients
from tests.helpers import write_hf_model
from tests.modeling.test_families import FAMILIES, LARGE

# For 64 x 96 pixels: options, and the grid of the last map with at least nine cells.
GRIDS = {
    "smallresnet": ({}, (8, 12)),
    "timm/test_resnet": ({}, (4, 6)),
    "timm/test_mambaout": ({}, (4, 6)),  # channels last
    "timm/test_vit": ({"depth": 2, "reg_tokens": 4}, (4, 6)),
    "timm/test_vit2": ({"depth": 1, "global_pool": "map"}, (4, 6)),
    "timm/deit_tiny_distilled_patch16_224": ({"depth": 1}, (4, 6)),
    "hf/dinov2": ({}, (8, 12)),
}


def noise(*size):
    return torch.randint(256, (3, *size), generator=torch.Generator().manual_seed(0)).byte()


def randomised(network, seed=0):
    """Some layers start as zeros, heads among them."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in network.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return ClassificationNet(network)


def named(name, size, options, folder):
    if name.startswith("hf/"):
        name = write_hf_model(folder, name.removeprefix("hf/"))
    torch.manual_seed(0)
    return build_network(name, False, 7, size, options=options)


def correlation(one, other):
    return float(torch.stack([one.flatten(), other.flatten()]).corrcoef()[0, 1])


@pytest.mark.parametrize("name", GRIDS)
def test_the_grid_is_found_and_the_map_follows_the_weights(name, tmp_path):
    options, grid = GRIDS[name]
    model, image = randomised(named(name, (64, 96), options, tmp_path)), noise(64, 96)
    before = attribute(model, image, 0)
    assert before.shape == grid and before.std() > 0
    assert torch.equal(attribute(model, image, 0), before)
    for weight in model.parameters():
        if weight.dim() > 1:
            nn.init.normal_(weight, std=float(weight.detach().std()))
    assert correlation(attribute(model, image, 0), before) < 0.7


@pytest.mark.families
@pytest.mark.parametrize("name", [*FAMILIES, *LARGE])
def test_each_family_has_a_map(name, tmp_path):
    size, options = (FAMILIES | LARGE)[name]
    model = randomised(named(name, size, yaml.safe_load(options.replace(":", ": ")), tmp_path))
    found = attribute(model, noise(size, size))
    assert found.isfinite().all() and found.shape[0] == found.shape[1] > 1 and found.std() > 0


def test_a_pooled_head_gets_its_class_activation_map():
    network, image = randomised(build_network("timm/test_resnet", False, 7)).model, noise(128, 128)
    model = ClassificationNet(network).eval()
    with torch.no_grad():
        features = network.forward_features(model.normalize(image[None]))[0]
        expected = torch.einsum("c,chw->hw", network.fc.weight[3], features)
    expected = (expected - expected.median()).relu() / 16
    found = attribute(model, image, 3)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3 * float(expected.max()))


class ClassToken(nn.Module):
    """Has no convolution, and puts the tokens before the batch. Its class token averages them."""

    def __init__(self, registers):
        super().__init__()
        self.extra, self.embed, self.norm = 1 + registers, nn.Identity(), nn.Identity()
        self.attention = nn.MultiheadAttention(3, 1, bias=False)
        self.attention.in_proj_weight.data = torch.cat([torch.zeros(6, 3), torch.eye(3)])
        self.attention.out_proj.weight.data = torch.eye(3)

    def forward(self, images):
        patches = nn.functional.avg_pool2d(images, 8).flatten(2).permute(2, 0, 1)
        tokens = self.embed(torch.cat([torch.zeros(self.extra, 1, 3), patches]))
        return self.norm(tokens + self.attention(tokens, tokens, tokens)[0])[0]


@pytest.mark.parametrize("registers", [0, 4])
def test_a_class_token_is_traced_back_to_the_patches(registers):
    image = torch.zeros(3, 32, 48, dtype=torch.uint8)
    image[0, 8:16, 32:40] = image[2, 24:, :8] = 255
    model = ClassificationNet(ClassToken(registers))
    assert divmod(int(attribute(model, image, 0).argmax()), 6) == (1, 4)
    assert divmod(int(attribute(model, image, 2).argmax()), 6) == (3, 0)


class Branches(nn.Module):
    """The branch that runs last sees only the second colour."""

    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second = nn.AvgPool2d(8), nn.ReLU(), nn.ReLU()

    def forward(self, images):
        first, second, _ = self.stem(images).split(1, 1)
        return (self.first(first) + self.second(second)).mean((2, 3))


def test_a_layer_in_a_branch_is_passed_over():
    image = torch.zeros(3, 32, 32, dtype=torch.uint8)
    image[0, :8, :8] = image[1, 24:, 24:] = 255
    found = attribute(ClassificationNet(Branches(), 0.5, 0.5), image)
    assert (found > found.max() / 2).nonzero().tolist() == [[0, 0], [3, 3]]


def never_compiles(*_):
    raise AssertionError


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_model_in_training_gives_the_same_map_and_is_left_as_it_was(context):
    plain, image = randomised(build_network("timm/test_resnet", False, 7)), noise(96, 96)
    model = ClassificationNet(copy.deepcopy(plain.model), freeze_backbone=True)
    assert fold_frozen_batch_norm(model.model, torch.randn(2, 3, 32, 32))
    checkpoint_gradients(model)
    model.model.compile(backend=never_compiles)

    def state():
        flags = [(weight.requires_grad, weight.grad) for weight in model.parameters()]
        layers = [(layer.training, len(layer._forward_hooks)) for layer in model.modules()]
        buffers = [buffer.tolist() for buffer in model.buffers()]
        return flags, layers, buffers, torch.get_rng_state().tolist()

    before = state()
    with context():
        found = attribute(model, image.clone())
    assert state() == before and not found.requires_grad
    torch.testing.assert_close(found, attribute(plain, image))
    assert all(weight.grad is None for weight in plain.parameters())


def test_a_model_that_was_built_and_run_in_inference_mode_gives_the_same_map():
    def levit():  # it caches its attention biases as it runs
        options = {"depth": [1, 1, 1]}
        return randomised(named("timm/levit_128s", 64, options, None)).eval()

    image, ordinary = noise(64, 64), levit()
    expected = attribute(ordinary, image)
    with torch.inference_mode():
        model = levit()
        model.logits(image[None])
        torch.testing.assert_close(attribute(model, image.clone()), expected)
    torch.testing.assert_close(attribute(model, image), expected)


def test_a_pooled_vector_is_not_taken_for_tokens(tmp_path):
    """Its 64 channels are as many as the 8 x 8 patches."""
    settings = dict(image_size=32, embed_dim=32, depths=[1, 1], num_heads=[2, 2], window_size=4)
    model = randomised(build_network(write_hf_model(tmp_path, "swinv2", **settings), True))
    assert attribute(model, noise(32, 32)).shape == (4, 4)


class Rearranged(nn.Module):
    """Averages the colours of 4 x 4 patches, whose last layer has them in another order."""

    def __init__(self, arrange):
        super().__init__()
        self.arrange, self.patches, self.last = arrange, nn.AvgPool2d(8), nn.ReLU()

    def forward(self, images):
        return self.last(self.arrange(self.patches(images)).flatten(2).mT).mean(1)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda cells: cells.mT,
        lambda cells: cells.flip(2),
        lambda cells: cells.roll((2, 2), (2, 3)),
        lambda cells: nn.functional.pad(cells.flatten(2), (0, 2)),
    ],
    ids=["by column", "upside down", "shifted", "extra tokens last"],
)
def test_tokens_in_another_order_do_not_move_the_peak(arrange):
    image = torch.zeros(3, 32, 32, dtype=torch.uint8)
    image[0, 8:16, 24:] = 255
    heat = attribute(ClassificationNet(Rearranged(arrange)), image, 0)
    assert divmod(int(heat.argmax()), 4) == (1, 3)

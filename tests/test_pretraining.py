import copy
import io
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.functional import pad, ten_crop

import fslcli
from benchmarks import plain
from benchmarks.fixtures import CPU, random_encoder, random_images
from fslcli.data.bank import ImageBank
from fslcli.models import winograd
from fslcli.models.resnet12 import RAMP_STEPS, DropBlock
from fslcli.recipes import RECIPES
from fslcli.recipes.loop import Training, rate_share
from fslcli.recipes.muon import Muon, orthogonalise
from fslcli.recipes.recipe import Batch
from fslcli.runtime.descent import Descent
from fslcli.runtime.device import Runtime
from fslcli.settings.images import BackboneSpec
from fslcli.settings.pretraining import resolve_pretraining
from fslcli.store import backbones
from fslcli.store.features import FeatureSplit
from fslcli.store.hdf5 import File
from fslcli.store.workspace import Workspace
from tests.conftest import TINY, as_flags, pictures

IMAGES, LABELS = np.concatenate([pictures(label, 8, noise=30) for label in range(4)]), np.arange(4).repeat(8)
STILL = {"pad": 0, "jitter": 0, "flip": False, "crop": "shift"}


def training_for(recipe, **overrides):
    given = {"recipe": recipe, "epochs": 2, "batch": 8, "backbone": {"size": 16, "zoom": 1, "width": 0.05}}
    given |= {"mixup_share": 0.5, "mixup_batch": 16} if recipe == "s2m2" else {}
    return Training(resolve_pretraining("", "paper", given | overrides), ImageBank(IMAGES, CPU.device), LABELS, CPU)


def finish(training):
    list(training.run(lambda encoder: {}))
    return training.encoder.weights()


@pytest.mark.parametrize(("name", "parameters", "entries"), [("resnet12", 12_424_320, 96), ("wrn28", 36_472_784, 153)])
def test_networks_have_the_published_sizes(name, parameters, entries):
    with torch.device("meta"):
        network = plain.network(BackboneSpec(name=name))
    assert sum(each.numel() for each in network.parameters()) == parameters
    assert len(network.state_dict()) == entries
    assert network(torch.zeros(2, 3, 84, 84, device="meta")).shape == (2, 640)


@given(
    st.integers(1, 5),
    st.integers(1, 11),
    st.integers(1, 11),
    st.integers(1, 6),
    st.sampled_from([1, 1024]),
    st.sampled_from(winograd.TILE_SIDES),
)
def test_winograd_is_the_direct_convolution_in_value_and_gradients(images, height, width, channels, chunk, side):
    generator = torch.Generator().manual_seed(0)
    shapes = (images, channels, height, width), (4, channels, 3, 3), (images, 4, height, width)
    maps, weight, pull = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    with mock.patch.object(winograd, "TILES_A_THREAD", chunk):
        results = winograd.convolve(maps, weight, side).mul_(2), 2 * torch.nn.functional.conv2d(maps, weight, padding=1)
    torch.testing.assert_close(
        *((each, *torch.autograd.grad(each, (maps, weight), pull)) for each in results), atol=6e-4, rtol=1e-4
    )


def test_a_wide_network_takes_winograd_and_gives_the_plain_features():
    encoder, images = random_encoder(size=32, width=0.5), torch.from_numpy(random_images(32, 32))
    with mock.patch.object(winograd, "convolve", wraps=winograd.convolve) as convolve:
        ours = encoder.embed(images)
    assert convolve.call_count == 11
    expected = plain.network(encoder.spec, encoder.weights())(encoder.normalise(encoder.clean(images)))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_dropblock_drops_whole_blocks_at_the_ramped_rate():
    torch.manual_seed(0)
    layer = DropBlock(5)
    assert (layer(torch.ones(16, 64, 10, 10)) == 0).float().mean() < 0.001
    layer.steps.fill_(RAMP_STEPS)
    output = layer(torch.ones(64, 64, 10, 10))
    dropped = (output == 0).sum((2, 3))
    assert dropped.sum() / output.numel() == pytest.approx(0.095, abs=0.012)
    assert dropped[dropped > 0].min() == 25
    assert output.mean() == pytest.approx(1)


def test_a_turned_image_gets_the_label_of_its_turn():
    recipe = training_for("ce", turn_share=0.5).lesson.recipe
    generator = torch.Generator().manual_seed(0)
    pixels, draws = torch.rand(600, 3, 16, 16, generator=generator), torch.rand(600, 8, generator=generator)
    batch, seen = Batch(pixels, torch.arange(600) % 4, torch.arange(600), draws, 0), []
    recipe.encoder.register_forward_pre_hook(lambda module, arguments: seen.extend(arguments[0]))
    outputs = recipe.predict(batch)
    turns = torch.tensor(
        [
            next(turn for turn in range(4) if torch.equal(image.rot90(turn, (1, 2)), shown))
            for image, shown in zip(pixels, seen, strict=True)
        ]
    )
    assert (turns.bincount() / 600).tolist() == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 6], abs=0.05)
    expected = torch.nn.functional.cross_entropy(outputs["classes"], batch.labels + 4 * turns)
    assert outputs["classes"].shape == (600, 16) and recipe.loss(outputs, batch) == expected


def test_ce_takes_the_plain_loops_steps():
    training = training_for("ce", epochs=3, batch=32, decay_after=[], augment=STILL, **{"backbone.dropout": False})
    spec, before = training.settings.backbone, training.encoder.weights()
    network, head = plain.network(spec, before), copy.deepcopy(training.lesson.recipe.classifier)
    batch = next(plain.loader(plain.Pictures(IMAGES, LABELS, plain.transform(spec)), 32, CPU.device))
    plain.pretrain(network, head, [batch] * 3, training.settings)
    for name, array in finish(training).items():
        np.testing.assert_allclose(array, network.state_dict()[name], atol=3e-3, err_msg=name)


def test_the_published_schedules():
    def rates(dataset, recipe):
        settings = resolve_pretraining(dataset, "paper", {"recipe": recipe})
        return [
            round(settings.lr * rate_share(settings, epoch / settings.epochs, 1e-4), 8)
            for epoch in range(settings.epochs)
        ]

    assert rates("mini", "ce") == [0.05] * 60 + [0.005] * 20 + [0.0005] * 20
    assert rates("tiered", "ce") == [0.05] * 30 + [0.005] * 10 + [0.0005] * 10 + [0.00005] * 10
    assert rates("mini", "ier") == rates("fc100", "skd") == [0.05] * 60 + [0.005] * 5
    assert rates("tiered", "s2m2") == [0.001] * 150
    tiered = resolve_pretraining("tiered", "paper", {"recipe": "s2m2"})
    assert [RECIPES["s2m2"].phase(tiered, epoch) for epoch in (99, 100)] == [(0, 64), (1, 256)]


def test_muon_evens_out_the_singular_values():
    left, _, right = torch.linalg.svd(
        torch.randn(6, 20, generator=torch.Generator().manual_seed(0)), full_matrices=False
    )
    result = left.T @ orthogonalise(left @ torch.diag(torch.linspace(0.1, 1, 6)) @ right) @ right.T
    torch.testing.assert_close(result, torch.diag(result.diagonal()), atol=1e-4, rtol=0)
    assert 0.6 < result.diagonal().min() < result.diagonal().max() < 1.25


def test_muon_skips_a_step_that_overflowed_and_undoes_the_loss_scale():
    runtime, changes = Runtime(CPU.device, torch.float16), []
    for each, factors in ((CPU, [1.0]), (runtime, [torch.inf, 1.0])):
        weight = torch.nn.Parameter(torch.linspace(-1, 2, 72).view(4, 2, 3, 3))
        descent = Descent(lambda factor, weight=weight: factor * weight.pow(3).sum(), [Muon([weight], 0.1)], each)
        weight.data *= 2 / weight.detach().norm()
        for factor in factors:
            descent.step(factor)
        changes.append((weight.detach(), descent.optimizers[0].state[weight]["momentum_buffer"]))
    torch.testing.assert_close(*changes)


def test_iers_contrast_against_a_loop_over_views_and_images():
    recipe = training_for("ier").lesson.recipe
    embeddings, rows = torch.nn.functional.normalize(torch.randn(16, 3, 64), dim=2), torch.tensor([4, 0, 9])
    losses = []
    for view, image in np.ndindex(16, 3):
        positive = embeddings[0, image] if view else recipe.memory[rows[image]]
        others = [row for index, row in enumerate(recipe.memory) if index != rows[image]]
        losses.append(-(torch.stack([positive, *others]) @ embeddings[view, image]).log_softmax(0)[0])
    assert recipe._contrast(embeddings, rows) == pytest.approx(np.mean(losses), abs=1e-5)


def test_s2m2_mixes_inputs_and_labels_alike():
    recipe = training_for("s2m2").lesson.recipe.eval()
    pixels, labels = torch.rand(4, 3, 16, 16), torch.arange(4)
    batch = Batch(pixels, labels, labels, torch.tensor([[0.9, 0.3, 0.1]] * 4), variant=0)
    outputs = recipe.predict(batch)
    expected = recipe.classifier(recipe.encoder(0.3 * pixels + 0.7 * pixels.roll(1, 0)))
    torch.testing.assert_close(outputs["mixed"], expected, atol=1e-5, rtol=0)
    entropy = torch.nn.functional.cross_entropy
    mixed = entropy(expected, 0.3 * torch.eye(4) + 0.7 * torch.eye(4).roll(1, 0))
    turned = entropy(outputs["classes"], torch.zeros(4).long()) + entropy(outputs["turns"], labels)
    torch.testing.assert_close(recipe.loss(outputs, batch), mixed + turned / 2)


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_and_its_student_learn(recipe):
    overrides = {"mixup_share": 0.25} if recipe == "s2m2" else {}
    training = training_for(
        recipe,
        epochs=8,
        augment=STILL,
        **{"distill.generations": 1, "backbone.name": "conv4", "backbone.width": 0.25},
        **overrides,
    )
    finish(training)
    losses = [epoch["loss"] for epoch in training.curve]
    assert losses[5] < 0.95 * losses[0] and losses[13] < 0.95 * losses[8]


@pytest.mark.parametrize(("recipe", "optimizer"), [("ce", "muon"), ("skd", "sgd"), ("ier", "sgd"), ("s2m2", "adam")])
def test_resuming_gives_the_same_weights(recipe, optimizer):
    options = {"optimizer": optimizer, "schedule": "triangle", "distill.generations": 1, "epoch_images": 16}
    whole, states = training_for(recipe, **options), []
    for _ in whole.run(lambda encoder: {}):
        torch.save(whole.state_dict(), buffer := io.BytesIO())
        states.append(buffer.getvalue())
    for state in (states[0], states[2], states[len(states) // 2 - 1], states[-3]):
        resumed = training_for(recipe, **options)
        resumed.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
        assert all(np.array_equal(array, whole.encoder.weights()[name]) for name, array in finish(resumed).items())
        assert resumed.curve == whole.curve


def test_the_same_seed_repeats_and_the_curve_is_stored(lab):
    again = File(fslcli.pretrain(lab.data, epochs=2, settings=TINY))
    assert again.fingerprint == File(lab.backbone).fingerprint
    assert File(fslcli.pretrain(lab.data, epochs=2, settings=TINY, seed=1)).fingerprint != again.fingerprint
    curve = again.read_group("curve")
    assert {name: len(values) for name, values in curve.items()} == dict.fromkeys(
        ["generation", "loss", "val_1shot", "val_5shot"], 2
    )


def test_a_diverged_run_is_an_error(lab, fsl, workspace):
    fsl("pretrain", "--dataset", lab.data, "--epochs", 1, *as_flags(TINY | {"lr": 1e9})).refused(
        "diverged in epoch 1", "lr"
    )
    assert not list(workspace.glob("backbone*"))


def test_ten_views_are_the_five_crops_of_the_padded_image_and_their_mirrors(lab):
    features = File(fslcli.extract_features(lab.backbone, settings={"views": 10}))
    encoder = backbones.load_encoder(File(lab.backbone), CPU)
    images = torch.from_numpy(FeatureSplit(features, "novel").images(Workspace()).stored)
    crops = ten_crop(pad(encoder.clean(images), 1, padding_mode="reflect"), 16)
    expected = torch.stack([encoder(crop) for crop in crops]).mean(0).detach()
    np.testing.assert_allclose(features.read("novel/features"), expected, atol=1e-4)
    np.testing.assert_allclose(features.read("base/features"), File(lab.features).read("base/features"), atol=1e-4)

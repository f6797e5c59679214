"""Combined backbones and their text towers, against timm's and open_clip's own models."""

import json

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms.functional import normalize

import fslcli
from fslcli.errors import UserError
from fslcli.methods import METHODS
from fslcli.models import combined, text
from fslcli.models.encoder import Encoder
from fslcli.models.multi_layer import MultiLayerFeatures
from fslcli.pipeline.datasets.backbones import backbone_from_classifier, timm_backbone, timm_info
from fslcli.pipeline.request.inputs import InputFlags
from fslcli.pipeline.request.sources import find_source
from fslcli.pipeline.run import Run
from fslcli.pipeline.support.table import Edits
from fslcli.settings.backbones import full_name
from fslcli.store.info import ClassifierInfo, HeadTransform
from fslcli.store.kinds import BackboneFile, ClassifierFile
from fslcli.store.workspace import Workspace
from fslcli.store.writing import Content, write
from tests import joint
from tests.conftest import ROOT, pictures
from tests.synthetic import CPU


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The backbone test_vit+clip, and open_clip's model of its second member."""
    folder = tmp_path_factory.mktemp("clip")
    model, workspace = joint.write_checkpoint(folder), Workspace(folder)
    with pytest.MonkeyPatch.context() as monkeypatch:
        joint.stand_in(monkeypatch, folder)
        yield timm_backbone(workspace, find_source(workspace, [], None, "test_vit+clip")), model


@torch.no_grad()
def test_each_block_is_its_members_own_embedding(made):
    backbone, clip = made
    encoder, first = backbone.load_encoder(CPU), joint.seeded_model("test_vit")
    images = torch.from_numpy(pictures(0, 2, side=168))
    pixels = images.permute(0, 3, 1, 2)[..., 4:-4, 4:-4] / 255
    larger = F.interpolate(pixels, joint.SIZE, mode="bicubic", antialias=True)
    larger = normalize(larger, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)

    groups = MultiLayerFeatures(encoder).groups(pixels)
    assert backbone.info.blocks == encoder.block_sizes == [64, 512]
    assert backbone.info.text_block == 1 and len(groups) == 4
    torch.testing.assert_close(groups[0][0], F.normalize(first(2 * pixels - 1)))
    torch.testing.assert_close(groups[0][1], clip.encode_image(larger, True), atol=3e-3, rtol=0)
    torch.testing.assert_close(encoder.embed(images), torch.cat(groups[0], 1))
    assert {block.shape[1] for block in groups[2]} == {64}
    assert backbone.read("weights/members.1.blocks.0.mlp.fc1.weight").dtype == np.int8


@torch.no_grad()
def test_texts_of_any_length_match_open_clips_at_full_context(made, monkeypatch):
    backbone, clip = made
    monkeypatch.setattr(text, "TEXTS_PER_BATCH", 2)
    texts = ["a very " * 30 + "long name", "wren", "a photo of a blue tit.", "", "\u65e5\u672c"]
    encoder = backbone.load_text_encoder(CPU)
    expected = clip.encode_text(open_clip.tokenize(texts, 24), normalize=True)
    torch.testing.assert_close(encoder.embed(texts), expected, atol=3e-3, rtol=0)
    assert encoder.logit_scale == pytest.approx(1 / 0.07)


def test_a_stored_tokenizer_cleans_cuts_and_pads_as_siglips():
    vocabulary = {"<unk>": 0, "</s>": 1, "blue": 2, "tit": 3}
    words, end = {"Sequence": {"id": "A", "type_id": 0}}, {"id": "</s>", "type_id": 0}
    tokenizer = {  # Only the file's format is the same in tokenizers 0.x and 1.
        "version": "1.0",
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [words, {"SpecialToken": end}],
            "pair": [words, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
        },
    }
    config = {"context_length": 4, "tokenizer_kwargs": {"clean": "canonicalize"}}
    tokenize = text._stored_tokenizer(
        np.frombuffer(json.dumps(tokenizer).encode(), np.uint8), config
    )
    assert tokenize(["Blue_tit!", "tit " * 9]).tolist() == [[2, 3, 1, 1], [3, 3, 3, 1]]


def test_a_backbone_without_a_text_tower_says_so(lab):
    with pytest.raises(UserError, match="conv4 has no text tower"):
        find_source(Workspace(), [lab.backbone], None, None).load_text_encoder(CPU)


def test_a_combination_can_start_at_random_without_a_download():
    encoder = Encoder(combined.spec_for("test_resnet+test_vit", 32), CPU, download=False)
    features = encoder.embed(torch.from_numpy(pictures(0, 1)))
    assert features.square().sum() == pytest.approx(2)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("defualt", "default"),
        ("dinov2-small", "vit_small_patch14_dinov2"),
        ("test_vit+resnt18", "resnet18"),
    ],
)
def test_a_mistyped_name_gets_a_few_suggestions(typed, meant):
    with pytest.raises(UserError, match=f"Did you mean {meant}") as error:
        timm_info(typed)
    assert len(str(error.value)) < 250


def classifier_of(backbone, path, arrays):
    used = backbone.info.spec.model_copy(update={"fit": "squash", "zoom": 1.0})
    info = ClassifierInfo(
        method="auto",
        backbone=backbone.info.model_copy(update={"spec": used}),
        transform=HeadTransform(power=1, normalise=True, blocks=()),
        threshold=0,
        report={},
    )
    write(path, "classifier", Content(arrays, info))
    return ClassifierFile(path)


def test_a_classifier_alone_gives_its_backbone_back(made, lab, tmp_path):
    for backbone in (made[0], BackboneFile(lab.backbone)):
        classifier = classifier_of(
            backbone,
            tmp_path / "birds.h5",
            backbone.arrays_for_classifier() | backbone.network_arrays(),
        )
        restored = backbone_from_classifier(Workspace(), classifier)
        assert restored.fingerprint == backbone.fingerprint and restored.info == classifier.backbone
        at_home = backbone_from_classifier(Workspace(backbone.path.parent), classifier)
        assert at_home.path == backbone.path != restored.path
    assert not isinstance(find_source(Workspace(), [], None, "test_vit+clip"), BackboneFile)


def test_a_released_classifier_gives_a_backbone_with_its_weights():
    classifier = ClassifierFile(ROOT / "tests" / "format-1" / "classifier.h5")
    weights = backbone_from_classifier(Workspace(), classifier).load_encoder(CPU).weights()
    np.testing.assert_equal(weights, classifier.read_group("weights"))


def test_fine_tuning_takes_the_small_backbone_and_refuses_a_combined_one(made, photos):
    run = Run(Workspace())
    default = InputFlags(edits=Edits(photos)).find(run)
    assert default.for_method(METHODS["auto"]).backbone.title == full_name("default")
    for name in ("lpftfb", "teacher"):
        assert default.for_method(METHODS[name]).backbone.title == full_name("small")
    with pytest.raises(UserError, match=r"cannot be fine-tuned.*--backbone small"):
        fslcli.adapt(support=photos, backbone="default", method="lpftfb")


def test_the_size_is_said_before_the_download(monkeypatch, capsys):
    def offline(*arguments):
        raise UserError(capsys.readouterr().err)

    monkeypatch.setattr(combined, "is_downloaded", lambda member: False)
    monkeypatch.setattr(combined, "download", offline)
    with pytest.raises(UserError, match="Downloading 693 MB"):
        timm_backbone(Workspace(), timm_info(full_name("default")))

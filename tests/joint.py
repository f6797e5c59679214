"""A tiny CLIP with random weights, which stands in for the hub's."""

import json

import open_clip
import timm
import torch
from safetensors.torch import save_file

from fslcli.models import combined, pretrained
from fslcli.settings.backbones import JOINT_MODELS, JointModel

TIMM_NAME, SIZE = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m", 224
CONFIG = {
    "embed_dim": 512,
    "vision_cfg": {"image_size": SIZE, "layers": 10, "width": 256, "patch_size": 16},
    "text_cfg": {"context_length": 24, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}


def write_checkpoint(folder):
    """Returns open_clip's own model, as the oracle."""
    (folder / "tiny-clip.json").write_text(json.dumps(CONFIG))
    open_clip.add_model_config(folder / "tiny-clip.json")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = open_clip.CLIP(**CONFIG).eval()
    save_file(model.state_dict(), folder / combined.JOINT_CHECKPOINT)
    return model


def stand_in(monkeypatch, folder):
    """`clip` is then the tiny model, and other timm models get seeded random weights."""
    monkeypatch.setitem(JOINT_MODELS, "clip_vit_b32", JointModel(TIMM_NAME, "tiny-clip", "tiny"))
    monkeypatch.setattr(combined, "_fetch", lambda repository, name: folder / name)
    monkeypatch.setattr(pretrained, "create", lambda spec, download: seeded_model(spec.name))


def seeded_model(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return timm.create_model(name, num_classes=0).eval()

import pytest

import fslcli
from fslcli.methods import METHODS
from fslcli.settings.base import build
from fslcli.settings.methods import Context
from fslcli.settings.pretraining import resolve_pretraining
from fslcli.store.file import File
from tests.conftest import TINY
from tests.synthetic import method_settings


@pytest.mark.parametrize("method", ["labelhalluc", "felmi"])
@pytest.mark.parametrize("dataset", ["cifar-fs", "fc100", "tiered", "eurosat"])
def test_the_fast_student_sees_a_ninth_of_the_images_at_most(method, dataset):
    def images(preset):
        model = METHODS[method].settings_class()
        settings = build(
            model,
            model.defaults(Context(dataset, "cifar-fs", 32, 5, 5, preset, is_small_network=True)),
        )
        anchors = settings.mixup.anchors if method == "felmi" else 0
        return settings.student.steps * (
            settings.student.base_batch + settings.student.support_batch + anchors
        )

    assert images("paper") >= 9 * images("fast")


def test_the_paper_preset_has_no_fast_setting():
    assert method_settings("lpftfb").ft.momentum == 0
    assert resolve_pretraining("cifar-fs", "paper", {}).turn_share == 0


def test_fast_pretraining_turns_no_characters():
    assert resolve_pretraining("cifar-fs", "fast", {}).turn_share > 0
    assert resolve_pretraining("omniglot", "fast", {}).turn_share == 0


@pytest.mark.parametrize("fill", ["zeros", "reflection"])
def test_the_teacher_fills_shifts_as_pretraining_did(lab, fill):
    backbone = fslcli.pretrain(lab.data, epochs=1, settings=TINY | {"augment.fill": fill})
    assert File(fslcli.pseudolabel(backbone, episodes=1)).settings["augment.fill"] == fill


def test_fast_labels_piped_on_give_the_fast_method(lab, fsl):
    flags = "--preset", "fast", "--episodes", 1
    labels = fsl("pseudolabel", lab.features, *flags).path
    piped, direct = (
        fsl("adapt", source, "--method", "felmi", "--set", "student.steps=1", *flags).path
        for source in (labels, lab.features)
    )
    assert piped == direct


@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize("is_small", [True, False])
@pytest.mark.parametrize("is_support", [True, False])
def test_felmi_mixes_each_batch_unless_that_has_few_base_images(preset, is_small, is_support):
    model = METHODS["felmi"].settings_class()
    context = Context("", "", 32, 5, 5, preset, is_support=is_support, is_small_network=is_small)
    settings = build(model, model.defaults(context))
    assert (settings.mixup.features == "batch") == (settings.student.base_batch > 16)

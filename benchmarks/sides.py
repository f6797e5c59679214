"""Our side and the baseline of each kind of work, as functions that do it once.

Data are synthetic and weights random, so a score only shows that both sides compute the same thing.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import fslcli
from fslcli.data.bank import ImageBank
from fslcli.data.episodes import Sampler
from fslcli.data.rng import EpisodeRng
from fslcli.engine import teacher
from fslcli.engine.fine_tuning import FineTuner, weight_layers
from fslcli.engine.task import Base, Task
from fslcli.methods import METHODS, cosine, felmi
from fslcli.methods.labelhalluc import support_copies
from fslcli.models import pretrained
from fslcli.models.encoder import Encoder
from fslcli.pipeline.run import Run
from fslcli.recipes.loop import Training
from fslcli.runtime.device import Runtime
from fslcli.settings.backbones import DINOV2_S
from fslcli.settings.images import ARCHITECTURES, BackboneSpec
from fslcli.settings.pretraining import resolve_pretraining
from fslcli.store.file import File
from fslcli.store.info import BackboneInfo
from fslcli.store.kinds import BackboneFile
from fslcli.store.writing import Content, in_group
from tests import oracles
from tests.synthetic import image_task, method_settings, random_encoder, random_images


@dataclass(frozen=True)
class Done:
    units: float
    """Episodes, steps or images."""
    score: float
    flops: float = 0
    """The arithmetic of one unit, as the plain procedure counts it."""
    seconds: float | None = None
    """Where the time is put together from parts."""


@dataclass(frozen=True)
class Bench:
    runtime: Runtime
    folder: Path

    @property
    def device(self) -> torch.device:
        return self.runtime.device

    @property
    def options(self) -> dict:
        return {"workspace": self.folder / "workspace", "device": str(self.device), "force": True}


Sides = tuple[Callable[[], Done], Callable[[], Done]]


def probe(
    method: str,
    shot: int,
    episodes: int,
    plain_episodes: int,
    bench: Bench,
    way: int = 5,
    size: int = 640,
    **changes: object,
) -> Sides:
    """From a features file to a results file. The score is on the episodes that both sides run."""
    random, arrays = np.random.default_rng(0), {}
    for split, classes, count in (
        ("base", 64, 600),
        ("novel", max(20, way), 600 if way <= 20 else 50),
    ):
        labels = np.arange(classes).repeat(count)
        features = np.abs(
            0.45 * random.standard_normal((classes, size), "f4")[labels]
            + random.standard_normal((len(labels), size), "f4")
        )
        np.savez(bench.folder / f"{split}.npz", features=features, labels=labels)
        arrays[split] = features, labels
    path = fslcli.import_file(
        base=bench.folder / "base.npz", novel=bench.folder / "novel.npz", **bench.options
    )
    settings, (features, labels) = method_settings(method, way, shot, **changes), arrays["novel"]
    sampler = Sampler(labels, list(map(str, range(labels.max() + 1))), settings.episode)
    classes, on_device = (
        torch.as_tensor(sampler.support_classes, device=bench.device),
        torch.as_tensor(features, device=bench.device),
    )
    statistics = oracles.base_statistics(*arrays["base"]) if method == "dc" else None
    centre = torch.as_tensor(arrays["base"][0].mean(0), device=bench.device)

    def ours() -> Done:
        results = File(
            fslcli.adapt(
                path,
                method=method,
                way=way,
                shot=shot,
                episodes=episodes,
                preset="paper",  # As `settings` has it for the other side.
                settings=changes,
                **bench.options,
            )
        )
        return Done(
            episodes,
            100
            * np.equal(
                *(results.read(name, slice(plain_episodes)) for name in ("predicted", "truth"))
            ).mean(),
        )

    def classify(number: int, support: np.ndarray, query: np.ndarray) -> np.ndarray:
        if method == "logistic":
            return oracles.logistic(
                oracles.l2_normalize(features[support]), sampler.support_classes
            ).predict(oracles.l2_normalize(features[query]))
        if method == "dc":
            return oracles.distribution_calibration(
                features[support],
                sampler.support_classes,
                features[query],
                statistics,
                settings.dc,
                random,
            )
        if method in ("ncm", "tim"):
            peer = _easyfsl(method, centre, settings)
            peer.process_support_set(on_device[support], classes)
            return peer(on_device[query]).argmax(1).cpu().numpy()
        # From our start and in our order, so that the two scores can be compared.
        task = Task(
            on_device[support][None],
            sampler.support_classes,
            EpisodeRng(0, range(number, number + 1)),
        )
        head = oracles.CosineHead(
            size, way, cosine.initial_probe(task, settings.lp).direction[0]
        ).to(bench.device)
        orders = cosine.epoch_orders(task, settings.lp)
        return (
            oracles.linear_probe(head, on_device[support], classes, orders, settings.lp)(
                on_device[query]
            )
            .argmax(1)
            .cpu()
            .numpy()
        )

    drawn = sampler.draw(range(plain_episodes))

    def baseline() -> Done:
        rows = enumerate(zip(drawn.classes, drawn.support, drawn.query, strict=True))
        predicted = [
            ids[classify(number, support, query)] for number, (ids, support, query) in rows
        ]
        return Done(plain_episodes, 100 * (predicted == labels[drawn.query]).mean())

    return ours, baseline


@cache
def _easyfsl(method: str, centre: torch.Tensor, settings: object) -> torch.nn.Module:
    from easyfsl.methods import TIM, SimpleShot

    if method == "ncm":
        return SimpleShot(feature_centering=centre, feature_normalization=2)
    weights = {"cross_entropy_weight": settings.support_weight, "temperature": settings.temperature}
    peer = TIM(
        fine_tuning_steps=settings.steps,
        fine_tuning_lr=settings.lr,
        feature_normalization=2,
        **weights,
    )
    # EasyFSL scores by cosine. This gives it the paper's logits, which take it less work.
    peer.cosine_distance_to_prototypes = lambda samples: (
        samples @ peer.prototypes.T - peer.prototypes.square().sum(1) / 2
    )
    return peer


def forward_flops(spec: object) -> float:
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        oracles.network(spec)(torch.zeros(1, 3, spec.size, spec.size))
    return counter.get_total_flops()


def _normalised(images: torch.Tensor, spec: object, device: torch.device) -> torch.Tensor:
    return torch.stack(
        [oracles.transform(spec)(Image.fromarray(image)) for image in images.cpu().numpy()]
    ).to(device)


def _moved(tuned: torch.nn.Module, encoder: Encoder) -> float:
    """How far the last weight layer has moved, in millionths of its norm."""
    last = weight_layers(encoder)[-1]
    name = next(name for name, module in encoder.network.named_modules() if module is last)
    after, before = (
        network.get_submodule(name).weight.detach() for network in (tuned, encoder.network)
    )
    return 1e6 * ((after - before).norm() / before.norm()).item()


def lpftfb(name: str, size: int, epochs: int, bench: Bench) -> Sides:
    """A unit is an epoch of both stages. Both sides take the same initial weights and batches."""
    if name in ARCHITECTURES:
        encoder = random_encoder(bench.runtime, name=name, size=size)
        network, flops = (
            oracles.network(encoder.spec, encoder.weights()),
            15 * forward_flops(encoder.spec),
        )
    else:
        encoder, flops = Encoder(BackboneSpec(name=name, size=size), bench.runtime), 0
        network = pretrained.create(encoder.spec, download=True).eval()
    settings = method_settings("lpftfb", 5, 1, size, lp={"epochs": epochs}, ft={"epochs": epochs})
    task, tuner = (
        image_task(encoder, 5, 1, 1),
        FineTuner(METHODS["lpftfb"].load(), encoder, 5, settings),
    )
    images, labels = (
        _normalised(task.images[0], encoder.spec, bench.device),
        task.tensor(task.classes),
    )
    network.to(bench.device)

    def ours() -> Done:
        tuner.fit(task)
        return Done(epochs, _moved(tuner.student.network, encoder), flops)

    def baseline() -> Done:
        start = cosine.initial_probe(task, settings.lp).direction[0]
        head = oracles.CosineHead(encoder.dimension, 5, start).to(bench.device)
        oracles.linear_probe(
            head, task.support[0], labels, cosine.epoch_orders(task, settings.lp), settings.lp
        )
        orders = task.tensor(task.rng.generator("fine-tuning").random((epochs, 5)).argsort(1))
        return Done(
            epochs,
            _moved(oracles.fine_tune(network, head, images, labels, orders, settings.ft), encoder),
        )

    return ours, baseline


def hallucination(method: str, size: int, steps: int, bench: Bench) -> Sides:
    """A unit is a step; the sides start alike, and draw their own batches and augmentation."""
    encoder = random_encoder(bench.runtime, name="resnet12", size=size)
    settings, task = (
        method_settings(method, 5, 5, size, student={"steps": steps}),
        image_task(encoder, 5, 5, 250),
    )
    tuner, spec, device = (
        FineTuner(METHODS[method].load(), encoder, 5, settings),
        encoder.spec,
        bench.device,
    )
    network = oracles.network(spec, encoder.weights()).to(device)
    flops = 3 * (270 if method == "felmi" else 250) * forward_flops(spec)

    def ours() -> Done:
        tuner.fit(task)
        return Done(steps, _moved(tuner.student.network, encoder), flops)

    def baseline() -> Done:
        logits, copies = (
            teacher.pseudolabel(task.teacher, task.base)[0].T,
            support_copies(task, settings),
        )
        pool, augment = (
            task.base.images.images.cpu().numpy(),
            oracles.transform(spec, settings.augment),
        )
        others, mixes = task.images[0].cpu().numpy()[copies], None
        if method == "felmi":
            chosen = felmi.choose_mixes(task, copies, logits, settings.mixup)
            weights, pairs = chosen.shares.topk(2)
            others, mixes = (
                np.concatenate([others, pool[chosen.anchors]]),
                (pairs[:, 0], pairs[:, 1], weights[:, 1], chosen.labels),
            )
        every_step = oracles.Pictures(others, np.zeros(len(others)), augment, repeats=steps)
        batches = (
            (
                base,
                soft,
                rest[: len(copies)],
                task.tensor(task.classes[copies]),
                rest[len(copies) :],
            )
            for (base, soft), (rest, _) in zip(
                oracles.loader(oracles.Pictures(pool, logits.cpu(), augment), 125, device, steps),
                oracles.loader(every_step, len(others), device),
                strict=True,
            )
        )
        head = torch.nn.Linear(640, 5).to(device)
        head.weight.data, head.bias.data = (
            task.initial_weights("weight", 5, 640)[0],
            task.initial_weights("bias", 5)[0],
        )
        return Done(
            steps, _moved(oracles.hallucinate(network, head, batches, settings, mixes), encoder)
        )

    return ours, baseline


def pretraining(size: int, steps: int, bench: Bench) -> Sides:
    """A unit is an image; the score is the loss in the first pass."""
    settings = resolve_pretraining("mini", "paper", {"backbone.size": size, "epochs": 1000})
    images, labels = random_images(64 * steps, size), np.arange(64 * steps) % 64
    with bench.runtime.seeded(0):
        training = Training(settings, ImageBank(images, bench.device), labels, bench.runtime)
    running, flops = training.run(lambda encoder: {}), 3 * forward_flops(settings.backbone)
    network, head = (
        oracles.network(settings.backbone).to(bench.device),
        torch.nn.Linear(640, 64).to(bench.device),
    )
    pictures, losses = (
        oracles.Pictures(images, labels, oracles.transform(settings.backbone, settings.augment)),
        [],
    )

    def ours() -> Done:
        return Done(sum(iter(running.__next__, 0)), training.curve[0]["loss"], flops)

    def baseline() -> Done:
        losses.append(
            oracles.pretrain(
                network, head, oracles.loader(pictures, 64, bench.device, steps), settings
            )
        )
        return Done(64 * steps, losses[0])

    return ours, baseline


def _backbone_file(encoder: Encoder, bench: Bench) -> Path:
    run, info = (
        Run.of(**bench.options),
        BackboneInfo(spec=encoder.spec, dataset="", recipe="random"),
    )
    content = Content(in_group("weights", encoder.weights()), info)
    return run.get_or_make(run.entry(BackboneFile, "random", {}, {}), lambda scratch: content).path


def _write_photos(
    root: Path, classes: int, count: int, shape: tuple[int, int], seed: int = 0
) -> Path:
    grain = np.random.default_rng(seed).integers(0, 12, (*shape[::-1], 3), np.uint8)
    for index, small in enumerate(random_images(classes * count, 48, seed)):
        (folder := root / f"{seed}-{index % classes}").mkdir(parents=True, exist_ok=True)
        if not (path := folder / f"{index}.jpg").exists():
            smooth = np.asarray(Image.fromarray(small).resize(shape, Image.Resampling.BILINEAR))
            Image.fromarray(np.minimum(smooth, 240) + grain).save(path, quality=90)
    return root


def extraction(size: int, count: int, shape: tuple[int, int], bench: Bench) -> Sides:
    """From JPEG files to a features file. The score is the mean feature's length."""
    encoder, root = (
        random_encoder(bench.runtime, name="resnet12", size=size),
        _write_photos(bench.folder / "jpeg", 4, count // 4, shape),
    )
    path, network = (
        _backbone_file(encoder, bench),
        oracles.network(encoder.spec, encoder.weights()).to(bench.device),
    )

    def ours() -> Done:
        workspace = {"workspace": bench.folder / f"fresh-{time.monotonic_ns()}"}
        features = File(
            fslcli.extract_features(path, dataset=root, **bench.options | workspace)
        ).read("novel/features")
        return Done(
            len(features), float(np.linalg.norm(features.mean(0))), forward_flops(encoder.spec)
        )

    def baseline() -> Done:
        features = oracles.extract(
            network, ImageFolder(root, oracles.transform(encoder.spec)), bench.device
        )
        return Done(len(features), features.mean(0).norm().item())

    return ours, baseline


def pseudolabelling(episodes: int, sample: int, bench: Bench) -> Sides:
    """An episode's share of 600, over 38,400 base images.

    Both sides time `sample` of those images and scale it. Ours is charged its share of the one
    extraction. The score is the mean feature's length.
    """
    encoder = random_encoder(bench.runtime, name="resnet12", size=32)
    settings, task, pool = (
        method_settings("felmi"),
        image_task(encoder, 5, 5, 1),
        random_images(sample, 32),
    )
    network, spec = oracles.network(encoder.spec, encoder.weights()).to(bench.device), encoder.spec
    base = Base(torch.rand(38_400, 640, device=bench.device), None)

    def timed(work: Callable[[], object]) -> tuple[float, object]:
        start = time.perf_counter()
        result = work()
        return time.perf_counter() - start, result

    def ours() -> Done:
        def teach() -> object:
            rng, images = (
                EpisodeRng(0, range(episodes)),
                task.images.expand(episodes, -1, -1, -1, -1),
            )
            head = teacher.train(encoder, replace(task, rng=rng, images=images), settings)
            return teacher.to_arrays(head, base, settings.filter)

        extracting, length = timed(
            lambda: encoder.embed(torch.from_numpy(pool)).mean(0).norm().item()
        )
        return Done(
            1, length, seconds=timed(teach)[0] / episodes + extracting * 38_400 / sample / 600
        )

    def baseline() -> Done:
        def teach() -> object:
            copies = oracles.Pictures(
                task.images[0].cpu().numpy(),
                task.classes,
                oracles.transform(spec, settings.augment),
                repeats=5,
            )
            model = oracles.logistic(
                oracles.l2_normalize(oracles.extract(network, copies, bench.device).cpu().numpy()),
                np.tile(task.classes, 5),
            )
            return model.decision_function(oracles.l2_normalize(base.features.cpu().numpy()))

        pictures = oracles.Pictures(pool, np.zeros(sample), oracles.transform(spec))
        extracting, length = timed(
            lambda: oracles.extract(network, pictures, bench.device).mean(0).norm().item()
        )
        return Done(1, length, seconds=timed(teach)[0] + extracting * 38_400 / sample)

    return ours, baseline


def prediction(count: int, shape: tuple[int, int], bench: Bench) -> Sides:
    """A classifier on DINOv2-S against timm's DINOv2-S with a logistic regression."""
    import timm

    root = _write_photos(bench.folder / "photos", 4, count // 4, shape)
    classifier = fslcli.adapt(support=root, backbone="small", **bench.options | {"force": False})
    model = (
        timm.create_model(DINOV2_S, pretrained=True, img_size=224, num_classes=0)
        .to(bench.device)
        .eval()
    )
    photos = ImageFolder(
        root,
        timm.data.create_transform(
            **timm.data.resolve_model_data_config(model) | {"input_size": 224}
        ),
    )
    regression = oracles.logistic(
        oracles.extract(model, photos, bench.device, 16).cpu().numpy(), photos.targets
    )

    def ours() -> Done:
        predictions = fslcli.predict(classifier, root, device=str(bench.device))
        start = time.perf_counter()  # Neither side's time includes loading its model.
        right = [row.label == Path(row.path).parent.name for row in predictions]
        return Done(len(right), 100 * np.mean(right), seconds=time.perf_counter() - start)

    def baseline() -> Done:
        return Done(
            len(photos),
            100
            * regression.score(
                oracles.extract(model, photos, bench.device, 16).cpu().numpy(), photos.targets
            ),
        )

    return ours, baseline

"""The sides of the work that runs a network: ours, the authors' way and a tuned loop.

Data are synthetic and weights random, so a score only shows that the sides compute the same thing.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from threadpoolctl import ThreadpoolController
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

import fslcli
from benchmarks import tuned_networks
from benchmarks.sides import Bench, Done, Sides
from fslcli.data.sampling.bank import ImageBank
from fslcli.data.sampling.rng import EpisodeRng
from fslcli.engine import teacher
from fslcli.engine.extraction import Extractor
from fslcli.engine.learner import Learner
from fslcli.engine.task import Base, Task
from fslcli.engine.workers import Workers
from fslcli.methods import METHODS, cosine, felmi
from fslcli.methods.labelhalluc import support_copies
from fslcli.models import pretrained
from fslcli.models.encoder import Encoder
from fslcli.models.split import named_weight_layers
from fslcli.pipeline.run import Run
from fslcli.recipes.loop import Training
from fslcli.runtime.threads import compute_threads, run_in_parallel
from fslcli.settings.images import ARCHITECTURES, BackboneSpec
from fslcli.settings.methods import MethodSettings
from fslcli.settings.pretraining import resolve_pretraining
from fslcli.store.file import File
from fslcli.store.info import BackboneInfo
from fslcli.store.kinds import BackboneFile
from fslcli.store.writing import Content, in_group
from tests import oracles
from tests.synthetic import image_task, method_settings, random_encoder, random_images

BASE_IMAGES, EPISODES = 38_400, 600
"""The size of miniImageNet's base split, and of a run that shares its features."""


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
    *_, name = named_weight_layers(encoder)
    after, before = (
        network.get_submodule(name).weight.detach() for network in (tuned, encoder.network)
    )
    return 1e6 * ((after - before).norm() / before.norm()).item()


def _workers(encoder: Encoder) -> int:
    """As in a run of many episodes, each core of a CPU takes its own."""
    return 1 if encoder.runtime.cuda else compute_threads()


def _our_fine_tuning(
    method: str, encoder: Encoder, task: Task, settings: MethodSettings, units: int, flops: float
) -> Callable[[], Done]:
    """An episode has `units`. As many run at once as in a command's run of `EPISODES`."""
    learner = Learner(METHODS[method], settings, lambda: encoder)
    workers = cache(lambda: Workers(learner, task, EPISODES))

    def episode(number: int) -> None:
        with workers().idle_learner() as idle:
            idle.fit(task)

    def ours() -> Done:
        count = workers().count
        run_in_parallel(episode, range(count), count)
        return Done(count * units, _moved(learner.tuner.student.network, encoder), flops)

    return ours


def lpftfb(name: str, size: int, epochs: int, bench: Bench) -> Sides:
    """A unit is an epoch of both stages. All sides take the same initial weights and batches."""
    if name in ARCHITECTURES:
        encoder = random_encoder(bench.runtime, name=name, size=size)
        network = oracles.network(encoder.spec, encoder.weights())
        flops = 15 * forward_flops(encoder.spec)
    else:
        encoder, flops = Encoder(BackboneSpec(name=name, size=size), bench.runtime), 0
        network = pretrained.create(encoder.spec, download=True).eval()
    settings = method_settings("lpftfb", 5, 1, size, lp={"epochs": epochs}, ft={"epochs": epochs})
    task = image_task(encoder, 5, 1, 1)
    images = _normalised(task.images[0], encoder.spec, bench.device)
    labels = task.tensor(task.classes)
    network.to(bench.device)
    tuned_backbone = tuned_networks.Backbone(network, bench.runtime)

    start = cosine.initial_probe(task, settings.lp).direction[0]
    orders = task.tensor(task.rng.generator("fine-tuning").random((epochs, 5)).argsort(1))

    def probed_head() -> nn.Module:
        head = oracles.CosineHead(encoder.dimension, 5, start).to(bench.device)
        probe_orders = cosine.epoch_orders(task, settings.lp)
        oracles.linear_probe(head, task.support[0], labels, probe_orders, settings.lp)
        return head

    def authors() -> Done:
        tuned = oracles.fine_tune(network, probed_head(), images, labels, orders, settings.ft)
        return Done(epochs, _moved(tuned, encoder))

    head = oracles.CosineHead(encoder.dimension, 5, start).to(bench.device)
    model = nn.Sequential(tuned_backbone, head)
    loop = tuned_networks.TrainingLoop(
        model,
        lambda rows: oracles.firth_loss(model(images[rows]), labels[rows], settings.ft.firth),
        oracles.fine_tuning_optimizer(tuned_backbone, head, settings.ft, fused=True),
    )

    def tuned() -> Done:
        loop.reset()
        head.load_state_dict(probed_head().state_dict())
        loop.run((rows,) for order in orders for rows in order.split(settings.ft.batch))
        return Done(epochs, _moved(tuned_backbone.network, encoder))

    return _our_fine_tuning("lpftfb", encoder, task, settings, epochs, flops), authors, tuned


def hallucination(method: str, size: int, steps: int, bench: Bench) -> Sides:
    """A unit is a step; the sides start alike, and draw their own batches and augmentation."""
    encoder = random_encoder(bench.runtime, name="resnet12", size=size)
    # The baselines are written for mixes that are chosen once.
    reading = {"mixup.features": "live"} if method == "felmi" else {}
    settings = method_settings(method, 5, 5, size, student={"steps": steps}, **reading)
    task, spec, device = image_task(encoder, 5, 5, 250), encoder.spec, bench.device
    network = oracles.network(spec, encoder.weights()).to(device)
    tuned_backbone = tuned_networks.Backbone(network, bench.runtime)
    flops = 3 * (270 if method == "felmi" else 250) * forward_flops(spec)

    pool, logits = task.base.images.images, teacher.pseudolabel(task.teacher, task.base)[0].T
    copies = support_copies(task, settings)
    labels = task.tensor(task.classes[copies])
    others, mixes = task.images[0][copies], None  # Every step has these, after its base images.
    if method == "felmi":
        chosen = felmi.choose_mixes(task, copies, logits, settings.mixup)
        weights, pairs = chosen.shares.topk(2)
        others = torch.cat([others, pool[chosen.anchors]])
        mixes = pairs[:, 0], pairs[:, 1], weights[:, 1], chosen.labels

    def new_head() -> nn.Linear:
        head = nn.Linear(encoder.dimension, 5).to(device)
        head.weight.data = task.initial_weights("weight", 5, encoder.dimension)[0]
        head.bias.data = task.initial_weights("bias", 5)[0]
        return head

    def as_batch(base: Tensor, soft: Tensor, rest: Tensor) -> tuple[Tensor, ...]:
        return base, soft, rest[: len(copies)], labels, rest[len(copies) :]

    def authors() -> Done:
        augment = oracles.transform(spec, settings.augment)
        base = oracles.Pictures(pool.cpu().numpy(), logits.cpu(), augment)
        every_step = oracles.Pictures(others.cpu().numpy(), np.zeros(len(others)), augment, steps)
        loaders = (
            oracles.loader(base, settings.student.base_batch, device, steps),
            oracles.loader(every_step, len(others), device),
        )
        batches = (as_batch(*base, rest) for base, (rest, _) in zip(*loaders, strict=True))
        student = oracles.hallucinate(network, new_head(), batches, settings, mixes)
        return Done(steps, _moved(student, encoder))

    head, augment = new_head(), tuned_networks.Transform(spec, device, settings.augment)

    def loss(rows: Tensor) -> Tensor:
        batch = as_batch(augment(pool[rows]), logits[rows], augment(others))
        return oracles.student_loss(tuned_backbone, head, batch, settings, mixes)

    optimizer = oracles.student_optimizer(tuned_backbone, head, settings.student, fused=True)
    loop = tuned_networks.TrainingLoop(nn.Sequential(tuned_backbone, head), loss, optimizer)

    def tuned() -> Done:
        loop.reset()
        drawn = tuned_networks.shuffled_rows(len(pool), settings.student.base_batch, steps, device)
        loop.run((rows,) for rows in drawn)
        return Done(steps, _moved(tuned_backbone.network, encoder))

    return _our_fine_tuning(method, encoder, task, settings, steps, flops), authors, tuned


def pretraining(size: int, steps: int, bench: Bench) -> Sides:
    """A unit is an image; the score is the loss in the first pass."""
    settings = resolve_pretraining("mini", "paper", {"backbone.size": size, "epochs": 1000})
    spec, device = settings.backbone, bench.device
    images, labels = random_images(64 * steps, size), np.arange(64 * steps) % 64
    with bench.runtime.seeded(0):
        training = Training(settings, ImageBank(images, device), labels, bench.runtime)
    running, flops = training.run(lambda encoder: {}), 3 * forward_flops(spec)
    network, head = oracles.network(spec).to(device), nn.Linear(640, 64).to(device)
    tuned_backbone = tuned_networks.Backbone(network, bench.runtime)
    pictures = oracles.Pictures(images, labels, oracles.transform(spec, settings.augment))
    resident, targets = (torch.as_tensor(array, device=device) for array in (images, labels))
    losses, tuned_losses = [], []

    def ours() -> Done:
        return Done(sum(iter(running.__next__, 0)), training.curve[0]["loss"], flops)

    def authors() -> Done:
        batches = oracles.loader(pictures, 64, device, steps)
        losses.append(oracles.pretrain(network, head, batches, settings))
        return Done(64 * steps, losses[0])

    model = nn.Sequential(tuned_backbone, copy.deepcopy(head))
    augment = tuned_networks.Transform(spec, device, settings.augment)
    loop = tuned_networks.TrainingLoop(
        model,
        lambda rows: nn.functional.cross_entropy(model(augment(resident[rows])), targets[rows]),
        oracles.pretraining_optimizer(model, settings, fused=True),
    )

    def tuned() -> Done:
        drawn = tuned_networks.shuffled_rows(len(images), 64, steps, device)
        tuned_losses.append(loop.run((rows,) for rows in drawn) / steps)
        return Done(64 * steps, tuned_losses[0])

    return ours, authors, tuned


def backbone_file(encoder: Encoder, bench: Bench) -> Path:
    run = Run.of(**bench.options)
    info = BackboneInfo(spec=encoder.spec, dataset="", recipe="random")
    content = Content(in_group("weights", encoder.weights()), info)
    return run.get_or_make(run.entry(BackboneFile, "random", {}, {}), lambda scratch: content).path


def write_photos(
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
    encoder = random_encoder(bench.runtime, name="resnet12", size=size)
    root = write_photos(bench.folder / "jpeg", 4, count // 4, shape)
    path = backbone_file(encoder, bench)
    network = oracles.network(encoder.spec, encoder.weights()).to(bench.device)
    tuned_backbone = tuned_networks.Backbone(network, bench.runtime)
    transform, flops = oracles.transform(encoder.spec), forward_flops(encoder.spec)

    def ours() -> Done:
        options = bench.options | {
            "workspace": bench.folder / f"fresh-{time.monotonic_ns()}",
            "precision": bench.runtime.precision,
        }
        features = File(fslcli.extract_features(path, dataset=root, **options)).read(
            "novel/features"
        )
        return Done(len(features), float(np.linalg.norm(features.mean(0))), flops)

    def authors() -> Done:
        features = oracles.extract(network, ImageFolder(root, transform), bench.device)
        return Done(len(features), features.mean(0).norm().item())

    def tuned() -> Done:
        batches = tuned_networks.decoded_batches(ImageFolder(root, transform), encoder.batch_size)
        features = tuned_networks.extract(tuned_backbone, batches)
        return Done(len(features), features.mean(0).norm().item())

    return ours, authors, tuned


def pseudolabelling(episodes: int, sample: int, bench: Bench) -> Sides:
    """An episode of a run, with its share of extracting the base images.

    The authors extract them in every episode, and the other sides once a run. Each side times
    `sample` of the images and scales that. The score is the mean feature's length.
    """
    encoder = random_encoder(bench.runtime, name="resnet12", size=32)
    spec, device, settings = encoder.spec, bench.device, method_settings("felmi")
    task, pool = image_task(encoder, 5, 5, 1), random_images(sample, 32)
    network = oracles.network(spec, encoder.weights()).to(device)
    tuned_backbone = tuned_networks.Backbone(network, bench.runtime)
    base = Base(torch.rand(BASE_IMAGES, encoder.dimension, device=device), None)
    extractor, blas = Extractor(encoder), ThreadpoolController().select(internal_api="openblas")
    unit_base, classes = nn.functional.normalize(base.features), np.tile(task.classes, 5)

    def an_episode(
        extract: Callable[[], Tensor], shared_by: int, teach: Callable[[], object], taught: int
    ) -> Done:
        start = time.perf_counter()
        length = extract().mean(0).norm().item()
        middle = time.perf_counter()
        teach()
        teaching = (time.perf_counter() - middle) / taught
        extracting = (middle - start) * BASE_IMAGES / sample / shared_by
        return Done(1, length, seconds=teaching + extracting)

    def ours() -> Done:
        def teach_chunk(worker: int) -> None:
            images = task.images.expand(episodes, -1, -1, -1, -1)
            many = replace(task, rng=EpisodeRng(0, range(episodes)), images=images)
            teacher.to_arrays(teacher.train(encoder, many, settings), base, settings.filter)

        def extract() -> Tensor:
            return torch.from_numpy(extractor.features(pool))

        workers = _workers(encoder)
        teach = partial(run_in_parallel, teach_chunk, range(workers), workers)
        return an_episode(extract, EPISODES, teach, workers * episodes)

    def authors() -> Done:
        def teach() -> object:
            augment = oracles.transform(spec, settings.augment)
            copies = oracles.Pictures(task.images[0].cpu().numpy(), task.classes, augment, 5)
            features = oracles.extract(network, copies, device).cpu().numpy()
            model = oracles.logistic(oracles.l2_normalize(features), classes)
            return model.decision_function(oracles.l2_normalize(base.features.cpu().numpy()))

        pictures = oracles.Pictures(pool, np.zeros(sample), oracles.transform(spec))
        return an_episode(lambda: oracles.extract(network, pictures, device), 1, teach, 1)

    def tuned() -> Done:
        def extract() -> Tensor:
            batches = torch.as_tensor(pool, device=device).split(encoder.batch_size)
            normalise = tuned_networks.Transform(spec, device)
            return tuned_networks.extract(tuned_backbone, map(normalise, batches))

        def teach() -> None:
            augment = tuned_networks.Transform(spec, device, settings.augment)
            batches = (augment(task.images[0].repeat(5, 1, 1, 1)) for _ in range(episodes))
            every = tuned_networks.extract(tuned_backbone, batches).cpu().numpy()
            for features in np.split(oracles.l2_normalize(every), episodes):
                with blas.limit(limits=1):  # NumPy's threads would contend with torch's.
                    model = oracles.logistic(features, classes)
                weight, bias = task.tensor(model.coef_), task.tensor(model.intercept_)
                logits = torch.addmm(bias[:, None], weight, unit_base.T)
                (teacher.entropy(logits) <= settings.filter.threshold).cpu()

        return an_episode(extract, EPISODES, teach, episodes)

    return ours, authors, tuned

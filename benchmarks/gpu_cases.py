"""The cases of `make gpu-check`. Each computes something under two runtimes, and compares."""

import gc
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import fslcli
from benchmarks.network_sides import backbone_file, write_photos
from benchmarks.sides import Bench
from fslcli.data.sampling.bank import ImageBank
from fslcli.data.sampling.episodes import Episodes
from fslcli.engine import teacher
from fslcli.engine.evaluation import Arrays, Evaluation
from fslcli.engine.fine_tuning import FineTuner
from fslcli.engine.learner import Learner
from fslcli.engine.samples import SampleBank, Samples
from fslcli.engine.split import Split, SplitImages
from fslcli.engine.task_builder import TaskBuilder
from fslcli.engine.workers import MIN_CUDA_WORKER_STEPS
from fslcli.methods import METHODS
from fslcli.models import pretrained
from fslcli.models.encoder import Encoder
from fslcli.recipes.loop import Training
from fslcli.runtime.device import Runtime
from fslcli.runtime.threads import run_in_parallel
from fslcli.settings.pretraining import resolve_pretraining
from fslcli.store.file import File
from tests.fine_tuning import CACHED_STUDENT
from tests.synthetic import CPU, image_task, method_settings, random_encoder, random_images

# Dropout is drawn on the device, and so differs between devices.
SPEC = {"name": "resnet12", "width": 0.125, "size": 16, "dropout": False}
MIXUP_BYTES = 44 * 2**30
"""The GPU memory below which `s2m2`'s mixup phase is checked with a smaller batch."""


class Check(NamedTuple):
    name: str
    compute: Callable[[Runtime], Tensor]
    tested: Runtime
    reference: Runtime
    tolerance: float
    """On the norm of the difference, relative to the reference's norm."""


def features(runtime: Runtime, name: str) -> Tensor:
    encoder = random_encoder(runtime, **SPEC | {"name": name})
    return encoder.embed(torch.from_numpy(random_images(16, 16)), views=4)


def probe(runtime: Runtime, method: str, changes: dict) -> Tensor:
    """The queries' probabilities in 40 episodes."""
    task = image_task(random_encoder(runtime, **SPEC), 5, 2, 40)
    support = torch.stack([task.support[0].roll(shift, 1) for shift in range(40)])
    query = task.base.features.expand(40, -1, -1)
    if method == "dc":  # Its samples differ between devices, so it needs many, in few episodes.
        support = query = support[:2]
    rng = replace(task.rng, episodes=range(len(support)))
    task = replace(task, support=support, query=query, rng=rng)
    with torch.no_grad():
        predictor = METHODS[method].load()(task, method_settings(method, 5, 2, **changes))
        split = Split(query.flatten(0, 1).cpu().numpy(), np.zeros(0, int), [])
        rows = np.arange(len(split.features)).reshape(len(query), -1)
        return predictor.scores(Samples(SampleBank(split, runtime.device), rows)).softmax(2)


def with_tf32(runtime: Runtime, compute: Callable[[Runtime], Tensor]) -> Tensor:
    """Start with TF32 on for matrix products, as in NVIDIA's containers."""
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return compute(runtime)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def _stage_options(runtime: Runtime, folder: str) -> dict:
    device = str(runtime.device)
    return {"workspace": Path(folder), "device": device, "precision": runtime.precision}


def logistic_stage(runtime: Runtime) -> Tensor:
    """The predictions of `fsl adapt`, one-hot, on features that are hard to tell apart."""
    random, labels = np.random.default_rng(0), np.arange(400) % 10
    vectors = np.abs(0.2 * random.normal(size=(10, 640))[labels] + random.normal(size=(400, 640)))
    with tempfile.TemporaryDirectory() as folder:
        options = _stage_options(runtime, folder)
        np.savez(source := Path(folder) / "novel.npz", features=vectors, labels=labels)
        imported = fslcli.import_file(novel=source, **options)
        results = File(fslcli.adapt(imported, method="logistic", shot=5, episodes=200, **options))
        return torch.eye(10)[results.read("predicted")]


def teaching(runtime: Runtime) -> Tensor:
    encoder = random_encoder(runtime, **SPEC)
    task = image_task(encoder, 5, 2, 40)
    return teacher.pseudolabel(teacher.train(encoder, task, method_settings("teacher")), task.base)


def weight_change(after: torch.nn.Module, before: dict[str, np.ndarray]) -> Tensor:
    changes = [
        parameter.detach().cpu() - torch.from_numpy(before[name])
        for name, parameter in after.named_parameters()
    ]
    return torch.cat([change.flatten() for change in changes])


def _random_timm_encoder(runtime: Runtime, name: str) -> Encoder:
    spec = pretrained.spec_for(name, 32)
    with CPU.seeded(0):
        state = pretrained.create(spec, download=False).state_dict()
    return Encoder(spec, runtime, {key: tensor.numpy() for key, tensor in state.items()})


def fine_tuning(
    runtime: Runtime,
    method: str,
    resident: bool = True,
    dropout: bool = False,
    timm: str = "",
    preset: str = "paper",
) -> Tensor:
    """The weights' change in a third episode, by when every step is a replay."""
    short = {"lp": {"epochs": 5}, "ft": {"epochs": 2}}
    if METHODS[method].needs_teacher:
        student = {"steps": 5, "base_batch": 16, "support_batch": 10, "lr": 0.002, "decay": True}
        short = {"student": student}
        if preset == "fast":
            short |= CACHED_STUDENT | {"student.lr": 1e-4}
    spec = SPEC | {"dropout": dropout}
    encoder = _random_timm_encoder(runtime, timm) if timm else random_encoder(runtime, **spec)
    settings = method_settings(method, 5, 2, 16, preset, **short)
    tuner = FineTuner(METHODS[method].load(), encoder, 5, settings)
    for episode in range(3):
        tuner.fit(image_task(encoder, 5, 2, 40, episode, resident))
    return weight_change(tuner.student.network, encoder.weights())


def on_streams(runtime: Runtime) -> Tensor:
    """The queries' scores in 12 episodes of `felmi`, with dropout. Graphs run on four streams."""
    encoder = random_encoder(runtime, **SPEC | {"dropout": True})
    images = random_images(100, 16)
    features = encoder.embed(torch.from_numpy(images)).cpu().numpy()
    split = Split(features, np.arange(100) % 5, list("abcde"), SplitImages(images))
    student = {"steps": 8, "optimizer": "sgd", "lr": 0.002}
    settings = method_settings("felmi", 5, 2, 16, "fast", student=student, **CACHED_STUDENT)
    scores = {}

    class Recording(Evaluation):
        def outcome(self, numbers: range, episodes: Episodes, logits: Tensor) -> Arrays:
            scores[numbers.start] = logits.cpu()
            return super().outcome(numbers, episodes, logits)

    learner = Learner(METHODS["felmi"], settings, lambda: encoder)
    evaluation = Recording(learner, TaskBuilder(split, split, 0, runtime.device))
    long_run = 4 * MIN_CUDA_WORKER_STEPS // settings.student.steps
    workers = evaluation.start_workers(long_run) if runtime.graphs else 1
    episodes = [range(number, number + 1) for number in range(12)]
    run_in_parallel(partial(evaluation.run, advance=lambda done: None), episodes, workers)
    return torch.cat([scores[number] for number in range(12)])


def _training(runtime: Runtime, image_count: int, given: dict) -> Training:
    settings = resolve_pretraining("", "paper", given)
    images = ImageBank(random_images(image_count, settings.backbone.side), runtime.device)
    return Training(settings, images, np.arange(image_count) % 4, runtime)


def pretraining(runtime: Runtime, recipe: str, optimizer: str) -> Tensor:
    given = {"recipe": recipe, "optimizer": optimizer, "backbone": SPEC | {"zoom": 1}}
    given |= {"epochs": 2, "batch": 8, "lr": 1e-4, "muon_lr": 1e-3, "schedule": "triangle"}
    if recipe == "s2m2":
        given |= {"mixup_batch": 8, "mixup_share": 1}
    if optimizer == "muon":
        given |= {"turn_share": 0.5}
    training = _training(runtime, 80, given)
    before = training.encoder.weights()
    list(training.run(lambda encoder: {}))
    return weight_change(training.encoder.network, before)


def mixup_memory(runtime: Runtime, batch: int, backbone: dict) -> Tensor:
    """The peak GiB of `s2m2`: 8 steps of its first phase, then enough to capture every mix."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    given = {"recipe": "s2m2", "epochs": 20, "mixup_share": 0.95, "backbone": backbone}
    training = _training(runtime, 2 * batch, given | {"batch": batch // 4, "mixup_batch": batch})
    list(training.run(lambda encoder: {}))
    peak = torch.cuda.max_memory_reserved() / 2**30
    print(f"       s2m2 peaked at {peak:.3g} GiB on {runtime}", flush=True)
    return torch.tensor(peak)


def pipeline(runtime: Runtime) -> Tensor:
    with tempfile.TemporaryDirectory() as folder:
        options = _stage_options(runtime, folder)
        backbone = fslcli.pretrain(epochs=1, settings={"backbone.width": 0.25}, **options)
        methods = ["ncm", "firth", "lpftfb", "felmi"]
        table = fslcli.benchmark(backbone, method=methods, episodes=4, preset="fast", **options)
        return torch.tensor([row.accuracy for row in table.rows])


def classifier(runtime: Runtime) -> Tensor:
    """`auto` with middle layers and a pool, from photos to `predict`'s probabilities."""
    with tempfile.TemporaryDirectory() as folder:
        options = _stage_options(runtime, folder)
        photos = write_photos(Path(folder, "photos"), 3, 6, (48, 32))
        pool = write_photos(Path(folder, "pool"), 3, 4, (48, 32), seed=1)
        backbone = backbone_file(random_encoder(CPU, **SPEC), Bench(CPU, Path(folder)))
        made = fslcli.adapt(backbone, support=photos, unlabeled=pool, **options)
        predictions = fslcli.predict(made, pool, top_k=3, **options)
        return torch.tensor([[chance for _, chance in sorted(row.top)] for row in predictions])


def checks(gpu: Runtime, memory: int) -> Iterator[Check]:
    """`memory` is the GPU's, in bytes. It is 0 in a rehearsal, which takes a tiny network."""
    gpu = replace(gpu, compilation="never")
    exact = replace(gpu, dtype=torch.float32)
    compiled = replace(exact, compilation="always")
    eager = replace(exact, graphs=False)
    # The GPU's own type is bfloat16 if it has that. float16 runs on all.
    dtypes = dict.fromkeys(dtype for dtype in (gpu.dtype, torch.float16) if dtype != torch.float32)
    reduced = [replace(gpu, dtype=dtype) for dtype in dtypes]

    for name in ("resnet12", "wrn28", "conv4"):
        work = partial(features, name=name)
        yield Check(f"features of {name}", work, exact, CPU, 1e-3)
        for runtime in reduced:
            yield Check(f"features of {name} in {runtime.precision}", work, runtime, CPU, 0.1)

    probes = [(name, {}) for name in ("auto", "ncm", "protonet", "logistic", "firth")]
    probes += [(name, {}) for name in ("ptmap", "bdcspn", "laplacianshot")]
    probes += [("alpha-tim", {"steps": 50})]
    probes += [("tim", {"steps": 50}), ("firth", {"lp.head": "mlp", "lp.epochs": 10})]
    for name, changes in [*probes, ("dc", {"dc.samples": 4000})]:
        work, tolerance = (
            partial(probe, method=name, changes=changes),
            0.1 if name == "dc" else 5e-3,
        )
        yield Check(f"{name} {changes or ''}".strip(), work, exact, CPU, tolerance)
    work = partial(with_tf32, compute=partial(probe, method="logistic", changes={}))
    yield Check("the logistic solver stops under TF32", work, exact, CPU, 2e-2)
    work = partial(with_tf32, compute=logistic_stage)
    yield Check("fsl adapt, started with TF32 on", work, exact, CPU, 0.03)
    yield Check("fsl adapt --support, then fsl predict", classifier, exact, CPU, 0.05)
    yield Check("teacher", teaching, exact, CPU, 1e-2)

    tunings = {
        name: partial(fine_tuning, method=name) for name in ("lpftfb", "labelhalluc", "felmi")
    }
    for timm in ("test_vit", "vit_small_patch16_dinov3"):  # The second cannot be captured.
        tunings[f"lpftfb on {timm}"] = partial(fine_tuning, method="lpftfb", timm=timm)
    for name in ("lpftfb", "felmi"):
        tunings[f"fast {name}"] = partial(fine_tuning, method=name, preset="fast")
    tunings["fast lpftfb on test_vit"] = partial(tunings["fast lpftfb"], timm="test_vit")
    for name, work in tunings.items():
        yield Check(f"{name}, eager", work, eager, CPU, 0.05)
        yield Check(f"{name}, graph against eager", work, exact, eager, 0.05)
        if memory:  # The mock GPU cannot run a compiler's kernels.
            yield Check(f"{name}, compiled against eager", work, compiled, eager, 0.05)
        for runtime in reduced:
            yield Check(f"{name}, graph in {runtime.precision}", work, runtime, eager, 0.6)
    work = partial(fine_tuning, method="felmi", resident=False)
    yield Check("felmi, images on the host", work, exact, CPU, 0.05)
    work = partial(fine_tuning, method="felmi", dropout=True)
    yield Check("felmi with dropout, graph against eager", work, exact, eager, 0.05)
    yield Check(
        "felmi on four streams, against one episode at a time", on_streams, exact, eager, 0.01
    )

    if memory:
        yield Check(
            "felmi on four streams, compiled against eager", on_streams, compiled, eager, 0.05
        )

    recipes = [("ce", "sgd"), ("ce", "muon"), ("skd", "sgd"), ("ier", "sgd"), ("s2m2", "adam")]
    for recipe, optimizer in recipes:
        name = f"pretrain {recipe} with {optimizer}"
        work = partial(pretraining, recipe=recipe, optimizer=optimizer)
        yield Check(f"{name}, eager", work, eager, CPU, 0.15)
        yield Check(f"{name}, graph against eager", work, exact, eager, 0.15)
        if memory:
            yield Check(f"{name}, compiled against eager", work, compiled, eager, 0.15)
        for runtime in reduced if recipe in ("ce", "s2m2") else ():
            reference = replace(runtime, graphs=False)
            yield Check(
                f"{name}, graph against eager in {runtime.precision}", work, runtime, reference, 0.6
            )

    # The published batch is 256. A rehearsal has no memory, and takes the least.
    batch = max(16, min(256, 256 * memory // MIXUP_BYTES // 16 * 16))
    backbone = {} if memory else {"width": 0.05, "size": 16}
    work = partial(mixup_memory, batch=batch, backbone=backbone)
    name = f"s2m2's mixup phase at batch {batch}, peak memory against eager"
    yield Check(name, work, gpu, replace(gpu, graphs=False), 0.4)
    yield Check("five stages on glyphs, accuracies", pipeline, gpu, CPU, 0.1)

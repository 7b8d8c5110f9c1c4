"""``train``: check the request, set the run up, and hand it to local processes or to torchrun's ranks."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsight.errors import GradsightError, GradsightWarning
from gradsight.intercept.seeding import seeded
from gradsight.training import checkpoint, cluster, folder, models
from gradsight.training.checkpoint import Checkpoint, Header, Origin, RunPath
from gradsight.training.coordinator import Event
from gradsight.training.epochs import Epochs, Progress
from gradsight.training.evaluation import Scores, rehearse
from gradsight.training.examples import Batches, Examples, is_images
from gradsight.training.learner import Loss, Task
from gradsight.training.logs import Epoch, Logs
from gradsight.training.processes import Processes
from gradsight.training.ranks import join
from gradsight.training.settings import Settings, validated
from gradsight.training.state import State


@dataclass(frozen=True)
class TrainResult:
    """The trained model, every epoch of the run, and the events of this call. Only rank 0 has the last two."""

    run: Path
    model: nn.Module
    history: tuple[Epoch, ...] = ()
    events: tuple[Event, ...] = ()

    @property
    def accuracy(self) -> float | None:
        return self.history[-1].accuracy if self.history else None


def train(
    model: nn.Module | str,
    data: Any,
    *,
    out: RunPath,
    val: Any = None,
    loss: Loss | None = None,
    resume: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> TrainResult:
    """Train ``model`` in place with workers that update its weights without a lock, and keep the run in ``out``.

    ``model`` is a module, ``"lenet"`` or ``"resnet18"``. ``data`` and ``val`` are pairs ``(inputs, targets)`` or
    map-style datasets. ``loss(output, targets)`` is cross-entropy unless given. ``options`` are the fields of
    ``Settings``. With ``resume``, a run in ``out`` goes on from its last epoch, with the options that it had.
    """
    return train_named(
        Origin(), model, data, val, Path(out), options, loss=loss, resume=resume, on_progress=on_progress
    )


def train_named(
    origin: Origin,
    model: nn.Module | str,
    data: Any,
    val: Any,
    run: Path,
    options: dict[str, Any],
    *,
    loss: Loss | None = None,
    resume: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> TrainResult:
    """``train`` for the command line, whose run keeps the `origin` of its model and data."""
    examples = Examples(data, model=model)
    held_out = None if val is None else Examples(val, "validation data", model)
    with ExitStack() as stack:
        stack.enter_context(seeded(0))
        ranks = join(validated(Settings, options).timeout)
        if ranks and ranks.rank:
            model, _ = _build(model, examples, held_out, 0, origin)
            cluster.work_for_server(ranks, model, loss or nn.functional.cross_entropy, examples)
            return TrainResult(run, model)
        if ranks:
            stack.enter_context(ranks)
            options, resume = options | {"workers": ranks.size - 1}, resume or ranks.restarted
        stack.enter_context(folder.claimed(run))
        settings, saved = folder.starting_point(run, resume, options)
        model, origin = _build(model, examples, held_out, settings.seed, origin)
        stack.enter_context(modes_kept(model))
        task = Task(model, loss or nn.functional.cross_entropy, Batches(examples, settings.batch_size, settings.seed))
        _check(task, held_out, settings)
        header = Header(
            settings=settings, origin=origin, data_fingerprint=examples.fingerprint(), own_loss=loss is not None
        )
        header, state = _restore(saved, header, model, shared=not ranks)
        if saved is None:
            checkpoint.save(run, Checkpoint(header, checkpoint.model_tensors(model), state.optimizer_snapshot()))
        logs = stack.enter_context(closing(Logs(run, header.epoch, settings.tensorboard)))
        threads = stack.enter_context(threads_shared(settings, 1 if ranks else settings.workers))
        epochs = Epochs(run, header, task, held_out, state, logs)
        epochs.run(
            cluster.Server(ranks, header, model, state) if ranks else Processes(task, state, threads), on_progress
        )
    _warn_of_collapse(epochs.scores, examples)
    return TrainResult(run, model, tuple(logs.history), tuple(logs.events))


def _build(
    model: nn.Module | str, examples: Examples, val: Examples | None, seed: int, origin: Origin
) -> tuple[nn.Module, Origin]:
    torch.default_generator.manual_seed(seed)
    if isinstance(model, nn.Module):
        return model, origin
    if not isinstance(model, str):
        raise GradsightError(f"The model is a {type(model).__name__}. Pass an nn.Module, 'lenet' or 'resnet18'.")
    built, shape, classes = models.sized_for(model, examples, val)
    return built, origin.model_copy(update={"model": model, "shape": shape, "classes": classes})


def _check(task: Task, val: Examples | None, settings: Settings) -> None:
    examples = task.batches.examples
    inputs, _ = examples.first(settings.batch_size)
    if settings.augment and not is_images(inputs):
        raise GradsightError("Augmentation needs images shaped (count, channels, height, width). Leave it off.")
    if settings.adversarial:
        if examples.labels is None or not isinstance(inputs, Tensor) or not inputs.is_floating_point():
            raise GradsightError("Adversarial training needs one floating-point input and class labels.")
        if inputs.min() < 0 or inputs.max() > 1:
            raise GradsightError("Adversarial training needs inputs in [0, 1]. Normalise them inside the model.")
    for part in filter(None, (examples, val)):
        rehearse(task, part)


def _restore(saved: Checkpoint | None, header: Header, model: nn.Module, shared: bool) -> tuple[Header, State]:
    if saved is None:
        return header, State(model, header.settings, shared=shared)
    if saved.header.data_fingerprint != header.data_fingerprint:
        raise GradsightError("This is not the training data that the run began with. Give that, or start a new run.")
    if saved.header.own_loss and not header.own_loss:
        raise GradsightError("The run was started with its own loss. Pass it again: train(..., loss=...).")
    saved.restore_model(model)
    state = State(model, header.settings, shared=shared)
    saved.restore_optimizer(state)
    origin = saved.header.origin.model_copy(update=header.origin.model_dump(exclude_defaults=True))
    return saved.header.model_copy(update={"settings": header.settings, "origin": origin}), state


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def threads_shared(settings: Settings, workers: int) -> Iterator[int]:
    """Each worker's share of the cores. Evaluation keeps to one share too, or it would stall them all."""
    everything = torch.get_num_threads()
    share = settings.threads or max(1, everything // workers)
    torch.set_num_threads(share)
    try:
        yield share
    finally:
        torch.set_num_threads(everything)


def _warn_of_collapse(scores: Scores | None, examples: Examples) -> None:
    if scores and max(scores.prediction_rates, default=0) == 1 and examples.labels is not None:
        warnings.warn(
            f"The model predicts label {scores.prediction_rates.index(1)} for every validation example. "
            "It has diverged or has not learned yet: try a lower learning rate, or more epochs.",
            GradsightWarning,
            stacklevel=4,
        )

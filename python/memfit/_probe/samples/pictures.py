"""Makes up the pictures of an image folder, or of a set of torchvision's, that is missing altogether."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from ..core import channel
from ..core.patches import wrap
from . import counts, stretch

_MADE_UP = "_memfit_picture"
# ImageNet's commonest size, and its classes.
_PHOTO, _CLASSES = (500, 375), 1000
# Only these have pictures, so that the labels suit any model.
_CLASSES_IN_USE = 2
_NOISY_PICTURES = 64


class _Set(NamedTuple):
    size: tuple[int, int]
    classes: int
    for_evaluation: int
    # How its own code keeps a picture in `data`, by channel, height and width. None for one that reads files.
    layout: str | None = None


_SETS = {
    "MNIST": _Set((28, 28), 10, 10_000, "hw"),
    "EMNIST": _Set((28, 28), 47, 18_800, "hw"),
    "USPS": _Set((16, 16), 10, 2007, "hw"),
    "CIFAR10": _Set((32, 32), 10, 10_000, "hwc"),
    "CIFAR100": _Set((32, 32), 100, 10_000, "hwc"),
    "SVHN": _Set((32, 32), 10, 26_032, "chw"),
    "STL10": _Set((96, 96), 10, 8000, "chw"),
    "ImageNet": _Set(_PHOTO, 1000, 50_000),
    "Imagenette": _Set(_PHOTO, 10, 3925),
    "Caltech101": _Set((300, 200), 101, 1000),
    "Caltech256": _Set(_PHOTO, 257, 1000),
    "CelebA": _Set((178, 218), 2, 19_962),
    "DTD": _Set((640, 480), 47, 1880),
    "EuroSAT": _Set((64, 64), 10, 1000),
    "FGVCAircraft": _Set((1024, 695), 100, 3333),
    "Flowers102": _Set((667, 500), 102, 6149),
    "Food101": _Set((512, 512), 101, 25_250),
    "GTSRB": _Set((50, 50), 43, 12_630),
    "OxfordIIITPet": _Set(_PHOTO, 37, 3669),
    "Places365": _Set((683, 512), 365, 36_500),
    "StanfordCars": _Set((640, 480), 196, 8041),
    "SUN397": _Set((800, 600), 397, 1000),
}
_FACE_ATTRIBUTES = 40


def for_torchvision(datasets: ModuleType) -> None:
    wrap(datasets.DatasetFolder, "__init__", _open_folder)
    for name in _SETS:
        kind = getattr(datasets, name)
        wrap(kind, "__init__", functools.partial(_open_set, datasets.VisionDataset, name))
        if _SETS[name].layout is None:
            wrap(kind, "__getitem__", _item)
            wrap(kind, "__len__", lambda own, it: len(it.targets) if _MADE_UP in vars(it) else own(it))


def for_timm(datasets: ModuleType) -> None:
    def create_reader(original: Callable[..., Any], name: str, root: Any = None, **options: Any) -> Any:
        is_folder = name in ("", "folder") and root is not None
        return original(name, _folder_for(root) if is_folder else root, **options)

    wrap(datasets, "create_reader", create_reader)


def _noise(*shape: int) -> Any:
    return importlib.import_module("numpy").random.default_rng(0).integers(0, 256, shape, "uint8")


def _picture(size: tuple[int, int]) -> Any:
    """Smooth, so that it decodes as quickly as a photograph."""
    return importlib.import_module("PIL.Image").fromarray(_noise(8, 8, 3)).resize(size)


def _folder_for(root: Any) -> Any:
    if any(files for _, _, files in os.walk(os.path.expanduser(root), followlinks=True)):
        return root
    channel.caveat(
        "pictures-made-up", library=root, width=_PHOTO[0], height=_PHOTO[1], classes=f"{_CLASSES:,}"
    )
    return _made_up_folder()


@functools.cache
def _made_up_folder() -> str:
    folder = tempfile.mkdtemp(prefix="pictures-", dir=channel.path(""))
    for number in range(_CLASSES):
        os.mkdir(of_class := os.path.join(folder, f"n{number:08}"))
        if number < _CLASSES_IN_USE:
            _picture(_PHOTO).save(os.path.join(of_class, f"n{number:08}_1.JPEG"))
    return folder


def _open_folder(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    if (folder := _folder_for(call.arguments["root"])) is not call.arguments["root"]:
        call.arguments.update(root=folder, allow_empty=True)
    original(*call.args, **call.kwargs)


def _open_set(
    base: type, name: str, original: Callable[..., None], dataset: Any, /, *args: Any, **kwargs: Any
) -> None:
    """The files are never downloaded, since the user has said that they are elsewhere."""
    if _known_as(dataset) != name:
        return original(dataset, *args, **kwargs)
    call = inspect.signature(original).bind(dataset, *args, **kwargs)
    call.apply_defaults()
    given = {**call.arguments, **call.arguments.get("kwargs", {})}
    for arguments in (call.arguments, call.arguments.get("kwargs", {})):
        arguments.update({"download": False} if "download" in arguments else {})
    try:
        return original(*call.args, **call.kwargs)
    except (RuntimeError, FileNotFoundError):
        kinds = given.get("target_types") or given.get("target_type")
        if kinds not in (None, "category", "attr", "identity"):
            raise
    transforms = {key: given.get(key) for key in ("transform", "target_transform")}
    base.__init__(dataset, given["root"], **transforms)  # type: ignore[misc]
    part = {key: given[key] for key in ("train", "split") if key in given}
    vars(dataset).update(part)
    _make_up(dataset, name, counts.is_for_evaluation(part))
    stretch.begin(dataset, part)
    if kinds == "attr":
        dataset.attr = importlib.import_module("torch").zeros(_FACE_ATTRIBUTES, dtype=int, device="cpu")
    return None


def _known_as(dataset: Any) -> str:
    return next(kind.__name__ for kind in type(dataset).__mro__ if kind.__name__ in _SETS)


def _make_up(dataset: Any, name: str, is_for_evaluation: bool) -> None:
    numpy, torch = map(importlib.import_module, ("numpy", "torch"))
    (width, height), classes, for_evaluation, layout = _SETS[name]
    channel.caveat(
        "pictures-made-up", library=type(dataset).__name__, width=width, height=height, classes=f"{classes:,}"
    )
    count = max(counts.wanted(is_for_evaluation), for_evaluation * is_for_evaluation)
    labels = numpy.arange(count) % classes
    fields = vars(dataset)
    if len(getattr(dataset, "classes", ())) != classes:
        fields["classes"] = [f"class {number}" for number in range(classes)]
    fields.update(class_to_idx={it: place for place, it in enumerate(dataset.classes)}, labels=labels)
    fields["targets"] = labels.tolist()
    if layout is None:
        fields[_MADE_UP] = _picture((width, height))
        fields["samples"] = fields["imgs"] = [("", label) for label in dataset.targets]
        return
    # Pages that are never written take no RAM.
    shape = [{"c": 3, "h": height, "w": width}[axis] for axis in layout]
    dataset.data = numpy.zeros((count, *shape), "uint8")
    dataset.data[:_NOISY_PICTURES] = _noise(min(count, _NOISY_PICTURES), *shape)
    if name.endswith("MNIST"):
        dataset.data, dataset.targets = torch.from_numpy(dataset.data), torch.from_numpy(labels)


def _item(original: Callable[..., Any], dataset: Any, index: Any) -> Any:
    if _MADE_UP not in vars(dataset):
        return original(dataset, index)
    picture, label = vars(dataset)[_MADE_UP].copy(), vars(dataset).get("attr", dataset.targets[index])
    return (
        dataset.transform(picture) if dataset.transform else picture,
        dataset.target_transform(label) if dataset.target_transform else label,
    )

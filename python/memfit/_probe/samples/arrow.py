"""Repeats the rows of Hugging Face's data sets as they load, so that splits and packing see them all."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..core.patches import wrap
from . import counts

_MAKERS = (
    "from_csv",
    "from_dict",
    "from_generator",
    "from_json",
    "from_list",
    "from_pandas",
    "from_parquet",
    "from_text",
)


def install(datasets: ModuleType) -> None:
    if "datasets.arrow_dataset" not in sys.modules:  # Many projects have a module of that name.
        return

    def repeated(rows: Any, is_for_evaluation: bool) -> Any:
        count = counts.wanted(is_for_evaluation, len(rows))
        if len(rows) in (0, count):
            return rows
        return rows.select(sys.modules["numpy"].arange(count) % len(rows), keep_in_memory=True)

    def load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The library makes sets for its own ends too.
        is_inner = sys._getframe(2).f_globals.get("__name__", "").startswith("datasets.")
        loaded = original(*args, **kwargs)
        if isinstance(loaded, datasets.DatasetDict) and not is_inner:
            loaded.update(
                {name: repeated(it, bool(counts.names_evaluation([name]))) for name, it in loaded.items()}
            )
        elif isinstance(loaded, datasets.Dataset) and not is_inner:
            # The one split of a lone file is called "train", whatever it is for.
            named = {"split": None} if isinstance(kwargs.get("data_files"), str) else {}
            return repeated(loaded, counts.is_for_evaluation({**kwargs, **named}))
        return loaded

    for name in ("load_dataset", "load_from_disk"):
        wrap(datasets, name, load)
    for name in _MAKERS:
        wrap(datasets.Dataset, name, load)
        setattr(datasets.Dataset, name, staticmethod(getattr(datasets.Dataset, name)))

"""Diffusers."""

from pathlib import Path
from typing import Any

from ..core.patches import wrap_class_method
from ..values import weights
from . import hollow_folders


def skip_weights(modeling: Any) -> None:
    weights.skip_in_from_pretrained(modeling.ModelMixin)


def load_from_configs(modeling: Any) -> None:
    def build(model_class: Any, folder: str, options: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        model = model_class.from_config(model_class.load_config(folder))
        return hollow_folders.saved_tensors(model), "float16" if options.get("variant") == "fp16" else None

    hollow_folders.fill_in_from_pretrained(modeling.ModelMixin, "diffusion_pytorch_model", build)


def ignore_variant(pipelines: Any) -> None:
    """A pipeline looks for its variant's files before it loads any part."""

    def load(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        parts = [it.parent for it in Path(str(given)).glob("*/config.json")]
        if parts and all(map(hollow_folders.lacks_weights, parts)):
            kwargs.pop("variant", None)
        return original(cls, *args, **kwargs)

    wrap_class_method(pipelines.DiffusionPipeline, "from_pretrained", load)

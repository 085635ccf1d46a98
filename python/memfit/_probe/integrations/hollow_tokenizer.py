"""For `--no-weights`: a folder that has only a model's config gets a tokenizer that stands in for its own."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..core import channel
from ..core.patches import wrap_class_method
from . import hollow_folders

_FILES = ("*token*", "vocab*", "merges*", "*.model", "tekken*")
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# Each byte that these leave is a token: a short word with its space, or about four letters of English.
_SHORTENING = (
    (r"(?<=\b[A-Za-z])[a-z]{1,6}", ""),
    (r" (?=[A-Za-z])", ""),
    (r"  +", " "),
    (r"[^\x00-\x7f]", "u"),
)
_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def stand_in(module: Any) -> None:
    """`module` has `AutoTokenizer`, or the base of all tokenizers."""

    def load(original: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get("pretrained_model_name_or_path")
        folder = Path(given, kwargs.get("subfolder") or "") if isinstance(given, (str, os.PathLike)) else None
        if not (folder and os.path.isfile(folder / "config.json")) or any(
            any(folder.glob(it)) for it in _FILES
        ):
            return original(cls, *args, **kwargs)
        channel.caveat("no-tokenizer", folder=hollow_folders.originals.get(folder, folder))
        config = json.loads((folder / "config.json").read_bytes())
        settings = {name: it for name, it in kwargs.items() if name in ("padding_side", "model_max_length")}
        return _of_bytes((config.get("text_config") or config).get("vocab_size", 0), settings)

    wrap_class_method(
        getattr(module, "AutoTokenizer", None) or module.PreTrainedTokenizerBase, "from_pretrained", load
    )


def _of_bytes(size: int, settings: dict[str, Any]) -> Any:
    """It has the model's size, since scripts resize their embeddings to it."""
    tokenizers, transformers = map(importlib.import_module, ("tokenizers", "transformers"))
    as_bytes = tokenizers.pre_tokenizers.ByteLevel
    names = [*_SPECIAL.values(), *sorted(as_bytes.alphabet())]
    names += [f"t{number}" for number in range(len(names), size)]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({name: place for place, name in enumerate(names)}, []))
    inner.pre_tokenizer, inner.decoder = as_bytes(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    replaced = [tokenizers.normalizers.Replace(tokenizers.Regex(pattern), by) for pattern, by in _SHORTENING]
    inner.normalizer = tokenizers.normalizers.Sequence(replaced)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, chat_template=_CHAT, **_SPECIAL, **settings
    )

"""Hugging Face models, from a folder or the hub."""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from geomcallbacks.errors import SetupError

_MARKERS = ("config.json", "adapter_config.json")


def is_model_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in _MARKERS)


@dataclass(frozen=True)
class Pretrained:
    """Names a model as ``from_pretrained`` takes it, and loads its parts."""

    location: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.location}@{self.revision}" if self.revision else self.location

    def load_config(self, trust_code: bool) -> Any:
        """Loads the config. It is ``None`` for an adapter, whose config is its base model's."""
        folder = Path(self.location)
        if folder.is_dir() and not (folder / "config.json").exists():
            return None
        with self._explaining_errors("the config"):
            return self._load(_transformers().AutoConfig, trust_code)

    def load_model(self, dtype: torch.dtype, trust_code: bool) -> nn.Module:
        transformers, config = _transformers(), self.load_config(trust_code)
        saved_as = (getattr(config, "architectures", None) or [""])[0]
        kind = getattr(transformers, saved_as, None)
        known = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if not known or (trust_code and hasattr(config, "auto_map")):
            kind = transformers.AutoModelForCausalLM
        with self._explaining_errors("the model"):
            model, report = self._load(
                kind, trust_code, dtype=dtype, weights_only=not trust_code, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise SetupError(
                f"{self} lacks {len(missing)} weights of a {type(model).__name__}, such as "
                f"{missing[0]}, and they would be random. Save the whole model."
            )
        model.config.use_cache = False
        return model

    def load_tokenizer(self, trust_code: bool) -> Any:
        """Loads the tokenizer. It is ``None`` for a folder that was saved without one."""
        folder = Path(self.location)
        if folder.is_dir() and not any([*folder.glob("tokenizer*"), *folder.glob("vocab.*")]):
            return None
        with self._explaining_errors("the tokenizer"):
            return self._load(_transformers().AutoTokenizer, trust_code)

    def _load(self, kind: Any, trust_code: bool, **options: Any) -> Any:
        return kind.from_pretrained(
            self.location, revision=self.revision, trust_remote_code=trust_code, **options
        )

    @contextmanager
    def _explaining_errors(self, part: str) -> Iterator[None]:
        logging = _transformers().utils.logging
        had_bars = logging.is_progress_bar_enabled()
        if Path(self.location).is_dir():  # only a download is worth a bar of its own
            logging.disable_progress_bar()
        try:
            yield
        except Exception as error:  # the hub, safetensors and tokenizers each have their own
            if "trust_remote_code" in str(error):
                raise SetupError(
                    f"{self} comes with code of its own. If you trust it, pass --trust-code (in "
                    "Python, trust_code=True)."
                ) from error
            where = "" if Path(self.location).is_dir() else " (no such folder, so from the hub)"
            raise SetupError(f"Can't load {part} of {self}{where}: {error}") from error
        finally:
            if had_bars:
                logging.enable_progress_bar()


def match_revisions(name: str, patterns: Sequence[str]) -> list[str]:
    """Returns the revisions that match globs such as ``step*000``. Plain names need no listing."""
    published: list[str] = []
    found: list[str] = []
    for pattern in patterns:
        if not set(pattern) & set("*?["):
            found.append(pattern)
            continue
        published = published or _published_revisions(name)
        if not (matches := fnmatch.filter(published, pattern)):
            raise SetupError(
                f"{name} has no revision like {pattern!r}. Some that it has: "
                f"{', '.join(published[:8])}."
            )
        found += matches
    return list(dict.fromkeys(found))


def _published_revisions(name: str) -> list[str]:
    _transformers()
    import huggingface_hub

    try:
        references = huggingface_hub.list_repo_refs(name)
    except Exception as error:
        raise SetupError(
            f"Can't list the revisions of {name} ({error}). Name them one by one."
        ) from error
    return [each.name for each in (*references.branches, *references.tags)]


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise SetupError(
            "Hugging Face models need transformers: pip install 'geomcallbacks[hf]'."
        ) from error
    return transformers

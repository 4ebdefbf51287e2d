"""The shapes of a PyTorch model that the user's own code builds, as in `--model file.py:name`."""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from .._errors import ConfigError, suggest

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):([\w.]*)")


def names_code(model: str) -> bool:
    return not Path(model).exists() and bool(_REFERENCE.fullmatch(model))


def require_torch(model: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError(f'--model {model} needs PyTorch: pip install ".[torch]"')


def read_module(model: str) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """The shapes of the trainable parameters, and the names of the embeddings among them."""
    require_torch(model)
    import torch
    from torch import nn

    source, _, name = model.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise ConfigError(f"--model {model}: there is no file {source}")
    with _as_a_script(source, Path(source).parent if is_file else Path()), torch.device("meta"):
        with _explained(f"--model {model}: importing {source}"):
            found: object = _import_file(source) if is_file else importlib.import_module(source)
        for part in name.split("."):
            if not hasattr(found, part):
                known = [each for each in dir(found) if not each.startswith("_")]
                raise ConfigError(f"--model {model}: there is no {part!r}; {suggest(part, known)}")
            found = getattr(found, part)
        if callable(found) and not isinstance(found, nn.Module):
            with _explained(f"--model {model}: calling {name}() with no arguments"):
                found = found()
    if not isinstance(found, nn.Module):
        raise ConfigError(
            f"--model {model}: {name} must be a torch.nn.Module or return one, but it gives "
            f"{type(found).__name__}"
        )
    trained = {key: each for key, each in found.named_parameters() if each.requires_grad}
    for key, each in trained.items():
        if isinstance(each, nn.UninitializedParameter):
            raise ConfigError(
                f"--model {model}: {key} is lazy and has no shape yet; run a batch through the "
                "model first"
            )
    if not any(each.numel() for each in trained.values()):
        raise ConfigError(f"--model {model} has no trainable parameters")
    tables = {
        id(x.weight) for x in found.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)
    }
    embeddings = [key for key, each in trained.items() if id(each) in tables]
    return {key: tuple(each.shape) for key, each in trained.items()}, embeddings


def _import_file(path: str) -> ModuleType:
    # Under its own name, the file could hide a module that is already loaded.
    spec = importlib.util.spec_from_file_location("_bpscompress_model", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _as_a_script(source: str, folder: Path) -> Iterator[None]:
    """The code finds its neighbours, sees none of our options, and cannot print into our JSON."""
    path, argv = sys.path[:], sys.argv
    sys.path.insert(0, str(folder.resolve()))
    sys.argv = [source]
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.path[:], sys.argv = path, argv


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        remedy = (
            "\nThe model is built on PyTorch's meta device, where tensors have no values. If it "
            "needs them, save its state dict, and give that file."
        )
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"{what} raised {cause}{remedy * ('meta' in cause.lower())}") from None

"""The shapes in a saved state dict or a .safetensors file. The values are never read."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .._errors import ConfigError
from .torch_models import require_torch

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")

_HOW = "save one with torch.save(model.state_dict(), path)"
_WRAPPERS = ("state_dict", "model_state_dict", "model")  # where checkpoints keep the weights
_BUFFERS = ("running_mean", "running_var")  # a file does not say what is trained


def read_weights(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        path.open("rb").close()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    read = _read_safetensors if path.suffix.lower() == ".safetensors" else _read_state_dict
    shapes = {name: shape for name, shape in read(path).items() if not name.endswith(_BUFFERS)}
    if not any(all(shape) for shape in shapes.values()):
        raise ConfigError(f"{path} holds no floating-point weights by name; {_HOW}")
    return shapes


def _read_safetensors(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(path, "np") as file:
            names = file.keys()
            return {
                name: tuple(tensor.get_shape())
                for name in names
                if (tensor := file.get_slice(name)).get_dtype().startswith(("F", "BF"))
            }
    except SafetensorError as error:
        raise ConfigError(f"{path} is damaged, or is not a safetensors file: {error}") from None


def _read_state_dict(path: Path) -> dict[str, tuple[int, ...]]:
    require_torch(str(path))
    import torch

    try:
        # On the meta device, tied weights could not be told apart.
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # each layer below has errors of its own for a wrong byte
        raise ConfigError(
            f"{path} is damaged, or holds objects other than tensors, which are not opened "
            f"because they could run code. It must be a state dict; {_HOW}"
        ) from None
    if not isinstance(saved, Mapping):
        return {}
    saved = next((saved[key] for key in _WRAPPERS if isinstance(saved.get(key), Mapping)), saved)
    first_names: dict[object, tuple[str, tuple[int, ...]]] = {}
    for name, value in saved.items():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            address = value.layout == torch.strided and value.data_ptr()
            first_names.setdefault((address or name, value.shape), (str(name), tuple(value.shape)))
    return dict(first_names.values())

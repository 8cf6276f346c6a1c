"""Starting a built-in model from published weights."""

from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

IMAGENET = "imagenet"

_REPOSITORY, _FILE = "timm/resnet18.a1_in1k", "model.safetensors"
_HEAD, _STEM = "fc.", "conv1.weight"


def load_backbone(model: nn.Module, source: str) -> None:
    """All but the classifier, whose classes are the user's own. Nothing is unpickled."""
    stored, own = _read(source), model.state_dict()
    wanted = [name for name in own if not name.startswith(_HEAD) and own[name].is_floating_point()]
    if missing := [name for name in wanted if name not in stored]:
        raise ValueError(f"{source} is not a ResNet-18 with timm's and torchvision's names: it lacks {missing[0]}")
    if own[_STEM].shape[1] == 1 and stored[_STEM].ndim == 4:  # as if the grey image were in all three channels
        stored[_STEM] = stored[_STEM].sum(1, keepdim=True)
    if extra := [name for name in stored if name.startswith("layer") and name not in own]:
        raise ValueError(f"{source} is not a ResNet-18: it also has {extra[0]}")
    for name in wanted:
        if stored[name].shape != own[name].shape:
            raise ValueError(f"{source}: {name} has shape {tuple(stored[name].shape)}, not {tuple(own[name].shape)}")
    model.load_state_dict(own | {name: stored[name] for name in wanted})


def _read(source: str) -> dict[str, Tensor]:
    path = _download() if source.lower() == IMAGENET else Path(source).expanduser()
    path = path / _FILE if path.is_dir() else path
    if not path.is_file():
        raise ValueError(f"model.weights must be {IMAGENET!r} or a safetensors file, and there is no file {path}")
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). A .pth file is a pickle, which is never loaded; "
            "convert one that you trust with safetensors.torch.save_file(torch.load(old), new)"
        ) from error


def _download() -> Path:
    from huggingface_hub import hf_hub_download  # which most runs need not import

    try:
        return Path(hf_hub_download(_REPOSITORY, _FILE))
    except Exception as error:  # a connection that breaks raises its HTTP library's own errors
        raise OSError(
            f"cannot get {_REPOSITORY} from Hugging Face; set model.weights to a copy of its {_FILE}. {error}"
        ) from error

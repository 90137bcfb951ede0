"""Finds packages that have been installed over each other's files, which pip does in silence."""

from importlib import metadata

from tunefarm.core.errors import TunefarmError


def overwritten() -> str:
    if _version("xgboost-cpu") and (xgboost := _version("xgboost")):
        raise TunefarmError(
            "xgboost and xgboost-cpu share their files, so XGBoost may have lost CUDA; "
            f"run `pip uninstall xgboost xgboost-cpu`, and then `pip install xgboost=={xgboost}`"
        )
    torch = _version("torch")
    if torch and _version("nvidia-nccl-cu13") and "nvidia-nccl-cu12" in " ".join(metadata.requires("torch") or ()):
        raise TunefarmError(
            "PyTorch's NCCL for CUDA 12 shares its files with XGBoost's for CUDA 13, so work across GPUs may fail; "
            f"run `pip uninstall nvidia-nccl-cu12 nvidia-nccl-cu13`, "
            f"and then `pip install 'xgboost<3.3' torch=={torch}`"
        )
    return "nothing is installed over XGBoost or PyTorch's NCCL"


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""

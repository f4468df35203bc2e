"""torch and the packages that must match it, from their metadata. Nothing is imported."""

import re
from collections.abc import Iterator
from importlib.metadata import Distribution, distributions
from pathlib import Path

from torchtriage.evidence.install import Package

# Packages that are compiled against one PyTorch, each with its compiled part.
_COMPANIONS = {
    "torchvision": "torchvision/_C*",
    "torchaudio": "torchaudio/lib/libtorchaudio.*",
    "torchtext": "torchtext/lib/libtorchtext.*",
    "xformers": "xformers/_C.*",
    "flash-attn": "flash_attn_2_cuda.*",
    "apex": "amp_C.*",
    "mmcv": "mmcv/_ext.*",
    "mmcv-full": "mmcv/_ext.*",
    "detectron2": "detectron2/_C.*",
    "pytorch3d": "pytorch3d/_C.*",
    "torch-scatter": "torch_scatter/_scatter_cpu.*",
    "torch-sparse": "torch_sparse/_spmm_cpu.*",
    "mamba-ssm": "selective_scan_cuda.*",
    "vllm": "vllm/_C.*",
}
_REQUIREMENT = re.compile(r"([\w.-]+) *\(?(==|>=) *([\w.+]+)")


def read_packages(paths: list[str]) -> list[Package]:
    torch = _installed("torch", paths)
    pins = {
        name: wanted
        for name, sign, wanted in _requirements(torch)
        if sign == "==" and name.startswith(("nvidia-", "triton"))
    }
    found = []
    for name in ("torch", "numpy", *_COMPANIONS, *pins):
        if package := _installed(name, paths):
            needs = (sign + wanted for on, sign, wanted in _requirements(package) if on == "torch")
            found.append(
                Package(name, _version(package, name), next(needs, ""), pins.get(name, ""))
            )
    return found


def compiled_parts(paths: list[str]) -> list[tuple[str, str]]:
    """The name of each installed companion, with each of its shared libraries."""
    return [
        (name, str(part))
        for name, pattern in _COMPANIONS.items()
        if (package := _installed(name, paths))
        for part in Path(str(package.locate_file(""))).glob(pattern)
        if part.suffix == ".so"
    ]


def _installed(name: str, paths: list[str]) -> Distribution | None:
    return next((found for found in distributions(name=name, path=paths) if _header(found)), None)


def _header(package: Distribution) -> str:
    """An interrupted install leaves folders whose metadata is missing or damaged."""
    try:
        text = package.read_text("METADATA") or package.read_text("PKG-INFO") or ""
    except (OSError, ValueError):
        return ""
    return text.partition("\n\n")[0]


def _requirements(package: Distribution | None) -> Iterator[tuple[str, ...]]:
    for line in re.findall(r"^Requires-Dist: (.*)", _header(package) if package else "", re.M):
        if "extra ==" not in line and (requirement := _REQUIREMENT.match(line)):
            yield requirement.groups()


def _version(package: Distribution, name: str) -> str:
    """PyPI's wheels keep their +cu121 in version.py alone."""
    own = Path(str(package.locate_file(f"{name}/version.py")))
    try:
        text = own.read_text(errors="replace")
    except OSError:
        text = ""
    stated = re.search(r"^__version__ = ['\"](\d.*)['\"]", text, re.M) or re.search(
        r"^Version: (.*)", _header(package), re.M
    )
    return stated[1] if stated else ""

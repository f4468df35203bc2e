"""PyTorch's official builds, and which cards and drivers they run on."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from torchtriage.catalog.tables import Version, dotted, rows, version

OLDEST_REHEARSED = (2, 10)  # the oldest PyTorch that the virtual card can be bound to
INDEX = "https://download.pytorch.org/whl"
_FIRST_FOR_NUMPY_2 = (2, 3)
# Jetson boards run only code that was compiled for them.
JETSON_CAPABILITIES = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}
ARM_ONLY_CAPABILITIES = JETSON_CAPABILITIES | {(11, 0), (12, 1)}


@dataclass(frozen=True)
class Build:
    torch: Version  # major and minor
    latest_patch: str
    variant: str
    pypi_default: bool
    cuda: Version
    architectures: tuple[Version, ...]
    torchvision: Version
    pythons: tuple[Version, Version]  # the oldest and the newest
    only_planned: bool  # announced, but never seen

    def runs_on(self, capability: Version) -> bool:
        return has_code_for(self.architectures, capability)

    @property
    def install_command(self) -> str:
        # torchvision goes with it, or the one that is installed would stop importing.
        packages = f"torch=={self.latest_patch} torchvision"
        if self.torch < _FIRST_FOR_NUMPY_2:
            packages += ' "numpy<2"'
        return f"pip install --force-reinstall {packages} --index-url {INDEX}/{self.variant}"


@dataclass(frozen=True)
class Toolkit:
    cuda: Version
    linux_driver: Version  # the oldest that works, minor-version compatibility included
    windows_driver: Version
    branch: int  # of the driver that was released with it
    capabilities: tuple[Version, Version]  # the oldest and the newest that it compiles for

    def oldest_driver(self, windows: bool) -> Version:
        return self.windows_driver if windows else self.linux_driver


@cache
def all_builds() -> tuple[Build, ...]:
    return tuple(
        Build(
            version(row["torch"]),
            row["latest_patch"],
            row["cuda_variant"],
            row["pypi_default"] == "yes",
            version(row["cuda"]),
            tuple(map(version, row["archs_linux_x86_64_wheel"].split(";"))),
            version(row["torchvision"]),
            (version(row["python_min"]), version(row["python_max"])),
            "cuda_variant" in row["recalled_fields"].split(";"),
        )
        for row in rows("torch_builds")
    )


@cache
def _toolkits() -> dict[Version, Toolkit]:
    return {
        version(row["cuda"]): Toolkit(
            version(row["cuda"]),
            version(row["minor_compat_linux"] or row["min_linux_driver"]),
            version(row["minor_compat_windows"] or row["min_windows_driver"]),
            version(row["min_linux_driver"])[0],
            (version(row["min_cc"]), version(row["max_cc"])),
        )
        for row in rows("cuda_drivers")
    }


def toolkit(cuda: Version) -> Toolkit | None:
    """An unlisted release from 11 on asks of the driver what the one before it does."""
    earlier = [known for known in _toolkits() if (11,) <= known <= cuda and known[0] == cuda[0]]
    return _toolkits().get(max(earlier, default=cuda[:2]))


def newest_driver_branch() -> int:
    return max(kit.branch for kit in _toolkits().values())


def first_driver_branch(capability: Version) -> int:
    """Earlier drivers do not know this generation of cards. 0 if the catalog does not either."""
    kits = _toolkits().values()
    if capability <= min(kit.capabilities[1] for kit in kits):
        return 0
    return min((kit.branch for kit in kits if capability <= kit.capabilities[1]), default=0)


def last_driver_branch(capability: Version) -> int | None:
    """Later drivers have dropped this generation of cards."""
    retired = (row for row in rows("retired_cards") if capability < version(row["before_cc"]))
    return min((int(row["last_driver_branch"]) for row in retired), default=None)


def has_code_for(architectures: tuple[Version, ...], capability: Version) -> bool:
    """Code for X.y runs on X.z when z >= y. PTX does not count: cuDNN and cuBLAS lack it."""
    if capability in JETSON_CAPABILITIES:
        return capability in architectures
    return any(built[0] == capability[0] and built <= capability for built in architectures)


def driver_runs(driver_cuda: Version, cuda: Version) -> bool:
    """From CUDA 11, a driver runs every runtime of its own major version."""
    return driver_cuda[0] >= cuda[0] if cuda >= (11,) else driver_cuda[:2] >= cuda[:2]


def newest_cuda_for_driver(driver: Version, windows: bool) -> Version:
    working = (kit.cuda for kit in _toolkits().values() if kit.oldest_driver(windows) <= driver)
    return max(working, default=())


def best_build(
    capabilities: list[Version],
    driver_cuda: Version = (),
    torch: Version = (),
    among: Iterable[Build] | None = None,
) -> Build | None:
    """The build to install: the present torch if it has one that fits, else the newest.

    Of one release's builds it takes the oldest CUDA, which asks least of the driver.
    """
    fitting = [
        build
        for build in (all_builds() if among is None else among)
        if not build.only_planned
        and all(map(build.runs_on, capabilities))
        and (not driver_cuda or driver_runs(driver_cuda, build.cuda))
    ]
    fitting.sort(key=lambda build: build.cuda)
    return max(fitting, key=lambda build: (build.torch == torch[:2], build.torch), default=None)


def describe(build: Build) -> str:
    return f"PyTorch {build.latest_patch} for CUDA {dotted(build.cuda)}"

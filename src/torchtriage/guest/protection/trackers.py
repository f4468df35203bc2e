"""Switches experiment trackers off, also where the script asks for them in so many words."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from torchtriage.hooks.calls import wrap_if_present
from torchtriage.hooks.imports import after_import

_ENVIRONMENT = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Functions that go to the network even when their library is offline.
_CALLS_HOME = {
    "comet_ml.env_logging": "get_env_cloud_details",
    "clearml.utilities.check_updates": "CheckPackageUpdates.check_new_package_available",
    "huggingface_hub.repocard": "RepoCard.validate",
}
# What `push_to_hub` and the Trainer change a repository with. The uploads all end in a commit.
_HUB_CHANGES = (
    *("create_repo", "create_commit", "create_branch", "create_tag", "upload_file"),
    *("upload_folder", "upload_large_folder", "preupload_lfs_files", "delete_repo", "delete_file"),
    *("delete_files", "delete_folder", "delete_branch", "delete_tag", "move_repo"),
    *("update_repo_settings", "super_squash_history"),
)


def install(scratch: str, assume: Callable[[str], None]) -> None:
    store = os.path.join(scratch, "trackers")
    os.environ.update(_ENVIRONMENT)
    for name in (
        "WANDB_DIR",
        "COMET_OFFLINE_DIRECTORY",
        "CLEARML_CACHE_DIR",
        "NEPTUNE_DATA_DIRECTORY",
    ):
        os.environ[name] = store
    os.makedirs(store, exist_ok=True)

    # For each module: its functions, and the arguments that they get whatever the script gave.
    forced: dict[str, dict[str, dict[str, Any]]] = {
        "wandb": {"init": {"mode": "disabled"}},
        "swanlab": {"init": {"mode": "disabled"}},
        "neptune": {f"{name}.__init__": {"mode": "debug"} for name in ("Run", "Model", "Project")},
        "neptune_scale": {"Run.__init__": {"mode": "disabled"}},
        "comet_ml": {
            f"{kind}Experiment.__init__": {"disabled": True}
            for kind in ("", "Existing", "Offline", "ExistingOffline")
        },
        "aim": {"Run.__init__": {"repo": store, "run_hash": None}},
        "visdom": {
            "Visdom.__init__": {
                "offline": True,
                "use_incoming_socket": False,
                "log_to_filename": os.path.join(store, "visdom.log"),
            }
        },
    }
    skipped = {
        "wandb": ("login",),
        "swanlab": ("login",),
        "comet_ml": ("login",),
        "clearml": ("Task.execute_remotely",),
    }

    def switch_off(module: ModuleType) -> None:
        name = module.__name__
        for function, arguments in forced.get(name, {}).items():
            wrap_if_present(module, function, functools.partial(_with_arguments, arguments))
        for function in skipped.get(name, ()):
            wrap_if_present(module, function, lambda _: lambda *args, **options: True)
        if name == "visdom":
            wrap_if_present(
                module, "Visdom.check_connection", lambda _: lambda *args, **options: True
            )
        if name == "comet_ml":
            wrap_if_present(module, "start", lambda _: lambda *args, **options: module.Experiment())
        assume(f"The experiment tracker {name} was switched off.")

    for name in {*forced, *skipped, "mlflow"}:
        after_import(name, switch_off)
    _confine_mlflow(store)
    after_import("huggingface_hub.hf_api", functools.partial(_skip_hub_changes, assume))
    for module, function in _CALLS_HOME.items():
        after_import(module, functools.partial(wrap_if_present, path=function, wrap=_doing_nothing))


def _doing_nothing(function: Any) -> Callable[..., None]:
    return lambda *args, **options: None


def _with_arguments(forced: dict[str, Any], function: Any) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        positional = list(args)
        remaining = dict(forced)
        for position, name in enumerate(list(inspect.signature(function).parameters)[: len(args)]):
            if name in remaining:
                positional[position] = remaining.pop(name)
        return function(*positional, **{**options, **remaining})

    return call


def _confine_mlflow(store: str) -> None:
    """It has no switch, so it gets a store of its own, whichever one the script names."""
    uri = f"file://{store}/mlruns"
    os.environ.update(MLFLOW_TRACKING_URI=uri, MLFLOW_ALLOW_FILE_STORE="true")
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
        os.environ.pop(name, None)

    def confine(registry: str, module: ModuleType) -> None:
        wrap_if_present(
            module, f"{registry}.get_store", lambda get: lambda self, *_, **__: get(self, uri)
        )

    for module, registry in (
        ("mlflow.tracking._tracking_service.registry", "TrackingStoreRegistry"),
        ("mlflow.tracking._model_registry.registry", "ModelRegistryStoreRegistry"),
    ):
        after_import(module, functools.partial(confine, registry))


def _skip_hub_changes(assume: Callable[[str], None], module: ModuleType) -> None:
    def skipping(name: str) -> Callable[..., Any]:
        def skip(api: Any, *args: Any, **options: Any) -> Any:
            assume("Nothing was pushed to the Hugging Face hub.")
            repository = options.get("repo_id") or (args[0] if args else "")
            if name == "create_repo":
                owner = "" if "/" in repository else "user/"
                return module.RepoUrl(f"{api.endpoint}/{owner}{repository}", endpoint=api.endpoint)
            commit = module.CommitInfo(
                commit_url=f"{api.endpoint}/user/model/commit/{'0' * 40}",
                commit_message=options.get("commit_message") or "",
                commit_description="",
                oid="0" * 40,
            )
            if not options.get("run_as_future"):
                return commit
            future: Future[Any] = Future()
            future.set_result(commit)
            return future

        return skip

    for name in _HUB_CHANGES:
        if hasattr(module.HfApi, name):
            setattr(module.HfApi, name, skipping(name))
            if hasattr(module, name):
                setattr(module, name, getattr(module.api, name))

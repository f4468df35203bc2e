"""Python imports this at start-up, because the launcher puts its folder on PYTHONPATH.

Any Python may run it, so it keeps to old syntax.
"""

import importlib
import os
import sys

_UNSUPPORTED = 3


def _load_package(folder: str) -> None:
    """Loads torchtriage alone: the packages beside it must not replace the script's own."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("torchtriage", os.path.join(folder, "__init__.py"))
    assert spec
    assert spec.loader
    package = sys.modules["torchtriage"] = module_from_spec(spec)
    spec.loader.exec_module(package)


def _start_guest(boot_folder: str) -> None:
    try:
        if sys.version_info < (3, 10):  # noqa: UP036
            raise RuntimeError("it needs Python 3.10 or later, and this is " + sys.executable)
        _load_package(os.path.dirname(os.path.dirname(boot_folder)))
        importlib.import_module("torchtriage.guest.rehearsing").start()
    except Exception as error:
        # Python would carry on after an error here, and run the script on the user's real files.
        sys.stderr.write("torchtriage could not start in this Python: " + str(error) + "\n")
        sys.stderr.flush()
        os._exit(_UNSUPPORTED)


def _run_the_users_own_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
if os.environ.get("TORCHTRIAGE_GUEST"):
    _start_guest(_folder)
_run_the_users_own_sitecustomize()

"""Each package imports only what its row in docs/architecture.md allows."""

import ast
import re
import sys

import pytest
from support import ROOT

SOURCE = ROOT / "src" / "torchtriage"
PACKAGES = sorted(path.parent.name for path in SOURCE.glob("*/__init__.py"))
ROWS = re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", (ROOT / "docs/architecture.md").read_text(), re.M)
ALLOWED = {package: set(re.findall(r"`(\w+)`", allowed)) for package, allowed in ROWS}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def test_every_package_has_a_row():
    assert sorted(ALLOWED) == PACKAGES


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_exactly_what_its_row_lists(package):
    names = (name for file in (SOURCE / package).rglob("*.py") for name in imported_by(file))
    used = {name.removeprefix("torchtriage.").partition(".")[0] for name in names}
    assert used - {package, "__version__", *sys.stdlib_module_names} == ALLOWED[package]


@pytest.mark.parametrize("package", ["catalog", "guest", "hooks", "training", "virtual"])
def test_what_enters_the_users_process_needs_only_torch(package):
    assert ALLOWED[package] <= {"catalog", "hooks", "virtual", "torch"}

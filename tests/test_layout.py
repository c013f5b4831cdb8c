"""The code can be found, and its layers hold."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import sb3_reinforce
from sb3_reinforce import REINFORCE, diagnostics
from sb3_reinforce.baselines import BASELINES

PACKAGE = Path(sb3_reinforce.__file__).parent
PUBLIC = [
    *(getattr(sb3_reinforce, name) for name in sb3_reinforce.__all__),
    *BASELINES.values(),
    *(cls for _, cls in inspect.getmembers(diagnostics, inspect.isclass) if cls.__module__ == diagnostics.__name__),
]


@pytest.mark.parametrize("cls", PUBLIC)
def test_the_source_of_a_public_class_opens(cls):
    assert f"class {cls.__name__}" in inspect.getsource(cls)


def test_the_algorithm_is_one_class():
    assert REINFORCE.__bases__ == (OnPolicyAlgorithm,)


def test_the_diagnostics_use_no_private_member():
    nodes = ast.walk(ast.parse(inspect.getsource(diagnostics)))
    assert [node.attr for node in nodes if isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr)] == []


def test_imports_point_down_the_table_of_layers():
    table = (PACKAGE.parent / "docs/architecture.md").read_text(encoding="utf-8").split("## The layers")[1]
    rows = [line.split("|")[1] for line in table.split("##")[0].splitlines() if line.startswith("| `")]
    depth = {name: number for number, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = depth[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        imported = re.findall(r"from sb3_reinforce(?:\.| import )(\w+)", path.read_text(encoding="utf-8"))
        assert [name for name in imported if depth[name] < own] == [], path

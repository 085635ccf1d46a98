"""Holds the Python side to the crate memfit-protocol: nothing is undefined, and nothing unused."""

import ast
import contextlib
import json
import re

import pytest
from conftest import ROOT

CRATE = ROOT / "crates/memfit-protocol"
PROTOCOL = json.loads((CRATE / "protocol.json").read_text())
MODULES = {path: ast.parse(path.read_text()) for path in sorted((ROOT / "python/memfit").rglob("*.py"))}
NODES = [node for module in MODULES.values() for node in ast.walk(module)]


def text(node):
    """A string as written, with {} for each hole of an f-string. None for anything else."""
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def texts(node):
    if isinstance(node, ast.JoinedStr) or text(node) is not None:
        return {text(node)}
    return {found for child in ast.iter_child_nodes(node) for found in texts(child)}


TEXTS = {found for module in MODULES.values() for found in texts(module)}


def calls(owner, name):
    """The calls of `owner.name`, however that was imported."""
    found = []
    for path, module in MODULES.items():
        imports = [node for node in ast.walk(module) if isinstance(node, ast.ImportFrom)]
        spellings = {f"{owner}.{name}", *([name] if path.stem == owner else [])}
        for node in imports:
            if (node.module or "").rpartition(".")[2] == owner:
                spellings.update(alias.asname or name for alias in node.names if alias.name == name)
        found += [
            node
            for node in ast.walk(module)
            if isinstance(node, ast.Call) and ast.unparse(node.func) in spellings
        ]
    assert found, f"nothing calls {owner}.{name}"
    return found


def test_records_have_the_kinds_and_fields_of_the_crate():
    sent = {}
    for call in calls("channel", "send") + calls("channel", "send_once") + calls("ending", "stop"):
        kind = text(call.args[0]) if call.args else "seen-enough"
        if kind is None:
            assert ast.unparse(call.args[0]) == "kind", "a kind is written out, or else passed on"
            continue
        record = PROTOCOL["records"][kind]
        given = {keyword.arg: keyword.value for keyword in call.keywords}
        assert set(record["required"]) <= set(given) <= set(record["fields"]), ast.unparse(call)
        for name, value in given.items():
            if isinstance(value, ast.Dict) and record["fields"][name]:
                assert set(map(text, value.keys)) == set(record["fields"][name]), ast.unparse(call)
        sent.setdefault(kind, set()).update(given)
    defined = {kind: set(record["fields"]) for kind, record in PROTOCOL["records"].items()}
    assert sent == defined


def test_the_settings_that_are_read_are_those_that_are_sent():
    assert {text(call.args[0]) for call in calls("channel", "setting")} == set(PROTOCOL["settings"])
    keywords = {node.arg for node in NODES if isinstance(node, ast.keyword)}
    # A trial's own settings go to the native follower, which has the crate's type for them.
    assert set(PROTOCOL["change"]) <= TEXTS | keywords


def test_the_probe_knows_each_change_and_order():
    assert {*PROTOCOL["changes"], *PROTOCOL["words"]} <= TEXTS
    # The other orders are told by their arriving at all.
    assert {"trial", *PROTOCOL["orders"]["trial"]["fields"]} <= TEXTS


def test_the_probe_knows_the_fields_of_the_hubs_requests_and_replies():
    replies = PROTOCOL["hub"]["replies"].values()
    assert {*PROTOCOL["hub"]["request"], *(name for reply in replies for name in reply["fields"])} <= TEXTS


def test_caveats_have_the_codes_and_details_of_the_registry():
    raised = set()
    for call in calls("channel", "caveat"):
        code = text(call.args[0])
        assert {keyword.arg for keyword in call.keywords} == set(PROTOCOL["caveats"][code]), ast.unparse(call)
        raised.add(code)
    assert raised == set(PROTOCOL["caveats"])


def test_files_and_variables_have_the_crates_names():
    opened = {name for call in calls("channel", "path") for name in texts(call) if name}
    assert opened <= set(PROTOCOL["files"]) <= TEXTS
    variables = {name for found in TEXTS for name in re.findall(r"\bMEMFIT_[A-Z_]+", found)}
    assert variables == set(PROTOCOL["variables"])


def numbers(values):
    return {name.lstrip("_").upper(): value for name, value in values.items() if type(value) is int}


def constants():
    """The whole numbers that are defined together: in a module, in one of its statements, or in a table."""
    modules, statements = [], []
    for module in MODULES.values():
        known = {}
        for statement in module.body:
            if isinstance(statement, (ast.Assign, ast.AnnAssign)):
                made = {}
                # Whatever needs more than arithmetic is no part of a layout.
                with contextlib.suppress(NameError):
                    exec(ast.unparse(statement), {**known, "__builtins__": {"range": range}}, made)
                known.update(made)
                tables = [value for value in made.values() if isinstance(value, dict)]
                statements += [numbers(it) for it in (made, *tables) if all(type(key) is str for key in it)]
        modules.append(numbers(known))
    return modules, statements


@pytest.mark.parametrize("name", PROTOCOL["layouts"])
def test_binary_layouts_have_the_crates_numbers(name):
    layout = PROTOCOL["layouts"][name].items()
    modules, statements = constants()
    assert any(layout <= defined.items() for defined in modules + statements), layout
    for defined in (found for found in statements if layout <= found.items()):
        # Several of PyTorch's actions may share a number.
        assert set(defined.values()) == {number for _, number in layout}, defined


def test_the_other_crates_use_the_protocol_and_define_none_of_it():
    sources = [path for path in (ROOT / "crates").glob("*/src/**/*.rs") if "test" not in path.name]
    rust = "\n".join(path.read_text() for path in sources if CRATE not in path.parents)
    assert not re.findall(r'"MEMFIT_\w+"', rust)
    for name in re.findall(r"pub const (\w+)", (CRATE / "src/variable.rs").read_text()):
        assert re.search(rf"\b{name}\b", rust), name
    rows = (CRATE / "src/caveat/rows.rs").read_text().partition('"The null GPU"')[2]
    stand_ins = "".join(path.read_text() for path in (ROOT / "crates").glob("*/functions/**/*.txt"))
    for name in re.findall(r"^ +(?:Unseen|Estimate|Note) \S+ (\w+)\(", rows, re.M):
        assert re.search(rf"caveat::{name}\b", rust) or f"guess:{name.upper()}" in stand_ins, name

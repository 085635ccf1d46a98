"""The jobs in jobs/plans, and a user who edits one as a plan says. benchmarks/plans.py uses both too."""

import ast
import re
from pathlib import Path

FOLDER = Path(__file__).parent / "jobs" / "plans"
# Each job's card, its budget, and what goes before and after its script.
JOBS = {
    "language_model": ("rtx-4090", "20GiB", [], []),
    "own_attention": ("t4", "6GiB", [], []),
    "segmenter": ("l4", "1GiB", [], []),
    "with_trainer": ("l4", "3500MiB", [], []),
    "with_lightning": ("l4", "1GiB", [], []),
    "data_parallel": ("l4", "1500MiB", ["-m", "torch.distributed.run", "--nproc-per-node", "4"], []),
    "searched": ("rtx-4090", "1GiB", [], ["{batch}"]),
}


def card_of(name):
    card = ["--gpu", JOBS[name][0], "--memory", JOBS[name][1], "--fraction", "1", "--overhead", "0"]
    # A plan offloads only where the RAM is known.
    return [*card, "--host-memory", "1TiB"]


def edited(source, changes):
    """The script and the variables to run it with."""
    tree, environment = ast.parse(source), {}
    # What wraps or replaces a whole statement comes after what looks inside it.
    for change in sorted(changes, key=lambda change: change["code"].startswith("with ")):
        if change["code"].startswith("export "):
            environment.update([change["code"].removeprefix("export ").split("=", 1)])
        else:
            follow(tree, change["kind"], change["code"], change["line"])
    return ast.unparse(ast.fix_missing_locations(tree)), environment


def calls(tree, name):
    return [it for it in ast.walk(tree) if isinstance(it, ast.Call) and ast.unparse(it.func).endswith(name)]


def statements(code):
    """With no line of the script's."""
    return ast.increment_lineno(ast.parse(code), 1000).body


def statement_at(tree, line):
    """The innermost block that holds the line, and its place there."""
    blocks = [node.body for node in ast.walk(tree) if isinstance(getattr(node, "body", None), list)]
    return [
        (block, at) for block in blocks for at, it in enumerate(block) if getattr(it, "lineno", 0) == line
    ][-1]


def follow(tree, kind, code, line):
    for name, options in re.findall(r"^([\w.]+)\(\.\.\., (.*)\)$", code, re.M):
        given = ast.parse(f"f({options})").body[0].value.keywords
        call = min(calls(tree, name), key=lambda call: abs(call.lineno - line))
        call.keywords = [it for it in call.keywords if it.arg not in {new.arg for new in given}] + given
    if kind == "micro-batch" and "# In the loop" in code:
        (loop,) = [it for it in tree.body if isinstance(it, ast.For) and calls(it, "backward")]
        loop.body[-3:] = statements(code.partition("\n")[2])
    elif "(..., " in code:
        return
    elif code.startswith("with "):
        # A trainer's own call has the line of the script's statement that started it.
        block, at = statement_at(tree, line)
        (wrapper,) = statements(code.partition("\n")[0] + " pass")
        wrapper.body, block[at] = [block[at]], wrapper
    elif kind == "eight-bit-optimizer":
        tree.body[:0] = statements("import bitsandbytes")
        (call,) = calls(tree, re.search(r"\.Adam\w?(?=8bit)", code)[0])
        call.func = statements(code)[1].value.func
        call.keywords = [it for it in call.keywords if it.arg != "fused"]
    elif kind == "results-to-cpu":
        (call,) = calls(tree, code.partition("(")[0])
        call.args = [ast.parse(f"({ast.unparse(call.args[0])}).detach().cpu()").body[0].value]
    elif kind == "efficient-attention" and "(q, k, v)" in code:
        block, at = statement_at(tree, line)
        block[at].value = statements(code.replace("(q, k, v)", "(q, k, v, is_causal=True)"))[0].value
    elif kind == "sharding":
        block, at = statement_at(tree, line)
        block[at : at + 1] = statements(code)
    else:
        if kind == "chunked-loss" and "loss_function" not in code:
            calls(tree, "functional.cross_entropy")[0].func = ast.Name("chunked_cross_entropy")
        # Once the model is built.
        starts = [
            at
            for at, it in enumerate(tree.body)
            if re.match(r"optimizer =|trainer =|Trainer\(", ast.unparse(it))
        ]
        tree.body[starts[0] : starts[0]] = statements(code)

"""Lift the NumPy code between ``.numpy()`` and ``torch.from_numpy`` out of a model, as a function of the array."""

import ast
import copy
import hashlib
import linecache
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradsight.diagnosis.subject import Subject
from gradsight.diagnosis.tape.blame import parsed
from gradsight.intercept import Site
from gradsight.intercept.site import frames_until

_ARRAY = "exported_array"
_ENTRIES = ("from_numpy", "tensor", "as_tensor", "asarray", "new_tensor", "Tensor", "FloatTensor", "DoubleTensor")


def lift(subject: Subject, leaves: Site, returns: Site) -> Callable[..., Any]:
    """Raises LookupError unless both lines are in one block. Other names keep the values that they had in a run."""
    statements = _statements(leaves, returns)
    result = next((node for node in ast.walk(statements[-1]) if _is_entry(node, returns)), None)
    if not isinstance(result, ast.Call):
        raise LookupError(returns)
    body = _Exit(leaves).visit(ast.Module([*statements[:-1], ast.Return(result.args[0])], []))
    text = f"def stage({_ARRAY}):\n" + "".join(f"    {line}\n" for line in ast.unparse(body).splitlines())
    file = f"<stage {hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names = _names_at(subject, leaves)
    exec(compile(text, file, "exec"), names)  # the model's own code, which has just run anyway
    return names["stage"]


def _statements(first: Site, last: Site) -> list[ast.stmt]:
    """The statements from one line to the other, in the innermost block that holds both."""
    found: list[ast.stmt] = []
    for node in ast.walk(parsed(first.file)) if first.file == last.file else ():
        for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
            if isinstance(block, list) and block and block[0].lineno <= first.line <= last.line <= block[-1].end_lineno:
                found = [each for each in block if each.end_lineno >= first.line and each.lineno <= last.line]
    if not found:
        raise LookupError(first)
    return copy.deepcopy(found)


def _covers(node: ast.expr, site: Site) -> bool:
    return node.lineno <= site.line <= (node.end_lineno or 0)


def _is_entry(node: ast.AST, site: Site) -> bool:
    if not (isinstance(node, ast.Call) and node.args and _covers(node, site)):
        return False
    return getattr(node.func, "attr", getattr(node.func, "id", "")) in _ENTRIES


class _Exit(ast.NodeTransformer):
    """Puts the parameter in place of ``tensor.numpy()``, or else of the tensor in ``np.asarray(tensor)``."""

    def __init__(self, site: Site) -> None:
        self.site, self.done = site, False

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "attr", "")
        if self.done or not _covers(node, self.site):
            return node
        if name == "numpy":
            self.done = True
            return ast.Name(_ARRAY)
        if name in ("array", "asarray") and node.args and ".numpy(" not in self.site.text:
            self.done, node.args[0] = True, ast.Name(_ARRAY)
        return node


def _names_at(subject: Subject, site: Site) -> dict[str, Any]:
    names: dict[str, Any] = {}

    def look(at: Site, tensor: Tensor) -> Tensor:
        for frame in frames_until(None) if at == site and not names else ():
            if (frame.f_code.co_filename, frame.f_lineno) == (site.file, site.line):
                names.update(frame.f_globals | dict(frame.f_locals))
                break
        return tensor

    subject.tape(tamper=look).release()
    return names

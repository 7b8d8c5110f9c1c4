"""Fewer and shorter names: copies of a variable go, and a variable gets its plain name back where that is free."""

import ast
import keyword
from collections import Counter
from collections.abc import Iterable

from gradsight.source.namespace import Namespace
from gradsight.source.writing.tidy import all_bodies


def _names(nodes: Iterable[ast.AST]) -> list[ast.Name]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)]


def _stores(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def merge_copies(function: ast.FunctionDef, temporaries: set[str]) -> None:
    """Drop ``a = b``, where `a` is assigned nowhere else and one name can serve for both."""
    everywhere: dict[str, list[ast.Name]] = {}
    for name in _names([function]):
        everywhere.setdefault(name.id, []).append(name)
    stores = Counter(name.id for names in everywhere.values() for name in names if _stores(name))
    stores.update(arg.arg for arg in function.args.args)
    for body in all_bodies(function):
        places = {name: position for position, statement in enumerate(body) for name in _names([statement])}
        dropped = set()
        for position, statement in enumerate(body):
            match statement:
                case ast.Assign([ast.Name(a) as target], ast.Name(b) as value) if stores[a] == 1 and a != b:
                    pass
                case _:
                    continue
            uses = [places.get(name, -1) for name in everywhere[a] if name is not target]
            changes = [places.get(name, -1) for name in everywhere[b] if _stores(name)]
            if b in temporaries and stores[b] == 1 and changes and 0 <= changes[0] < position:
                old, new = (a, b) if a in temporaries else (b, a)
            elif (a in temporaries or a.startswith("d_")) and uses and min(uses) > position:
                last = max(uses) + (not isinstance(body[max(uses)], ast.Assign))  # an assignment reads, then writes
                if any(position < change < last for change in changes):
                    continue
                old, new = a, b
            else:
                continue
            everywhere[a].remove(target)
            everywhere[b].remove(value)
            for name in everywhere[old]:
                name.id = new
            everywhere[new] += everywhere.pop(old)
            dropped.add(statement)
        body[:] = [statement for statement in body if statement not in dropped]


def shorten_names(function: ast.FunctionDef, namespace: Namespace) -> None:
    """Give ``i_1`` the name ``i``, if the version that had it is gone."""
    names = _names([function])
    parameters = {each.arg for each in ast.walk(function) if isinstance(each, ast.arg)}
    own = {name.id for name in names if _stores(name)} - parameters
    busy = {*(name.id for name in names), *parameters, *keyword.kwlist}
    shorter: dict[str, str] = {}
    for name, stem in namespace.stems.items():
        pair = {old: new for old, new in ((name, stem), (f"d_{name}", f"d_{stem}")) if old in own - shorter.keys()}
        if pair and not {stem, f"d_{stem}"} & busy:
            shorter.update(pair)
            busy |= {stem, f"d_{stem}"}
    for each in names:
        each.id = shorter.get(each.id, each.id)

"""Lowering calls: operations, users' templates, inlined helpers and recursive procedures."""

import ast
import dis
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from gradsight import ops
from gradsight.source import ir, library, runtime
from gradsight.source.ir import FALSE, NONE, Atom, Const, Unsupported, Var, literal
from gradsight.source.lowering.builder import Closure, assigned_names, own_nodes
from gradsight.source.lowering.statements import Statements
from gradsight.source.namespace import Namespace
from gradsight.source.reading import FunctionNode, is_library, syntax_of, text_of

Named = dict[str, Atom]
_READS_ONLY = ("get", "items", "keys", "values", "index", "count")
_DEEPEST = 40


class Mismatch(Unsupported):
    """The arguments do not fit the function's parameters."""


def _is_function(atom: Atom) -> bool:
    return isinstance(atom, Const) and callable(atom.value) and not isinstance(atom.value, type)


def _literal_of(value: Any) -> Const | None:
    simple = value is None or type(value) in (bool, int, str) or (type(value) is float and value == value)
    return literal(value) if simple else None


class Lowering(Statements):
    def __init__(self, namespace: Namespace, mode: str) -> None:
        super().__init__(namespace, mode)
        self._stack: list[tuple[Any, dict[Any, ir.Procedure]]] = []

    def _call(self, node: ast.Call) -> Atom:
        function, method = self._callee(node.func)
        value = function.value if isinstance(function, Const) and not method else None
        if value in (zip, enumerate, reversed) and self._called(node) and node.args:
            each = [ast.comprehension(ast.Name("$item", ast.Store()), node, [], 0)]
            return self.expression(ast.GeneratorExp(ast.Name("$item", ast.Load()), each))
        if value is sum and len(node.args) == 1 and not node.keywords:
            terms = node.args[0]
            if isinstance(terms, ast.GeneratorExp | ast.ListComp):
                total = ast.BinOp(ast.Name("$total", ast.Load()), ast.Add(), terms.elt)
                return self.comprehension(
                    terms.generators, literal(0), ast.Assign([ast.Name("$total", ast.Store())], total)
                )
        if value is next and node.args and isinstance(node.args[0], ast.Name):  # takes one item, and leaves the rest
            return self.call(function, [self.lookup(node.args[0].id), *map(self.expression, node.args[1:])])
        args, starred = self.spread(node.args)
        named: Named = {}
        for keyword in node.keywords:
            given = self.expression(keyword.value)
            named.update({keyword.arg: given} if keyword.arg else self._keywords(given, value, len(args), named))
        if starred and (spread := self._spread_for(value, args, starred, named)) is not None:
            args, starred = spread, []
        if starred and value is zip and len(args) == 1:
            return self.run(library.python.transposed, *args)
        if not method and not starred:
            return self.call(function, args, named)
        self.escape(*args)
        operands = [function, *args, *named.values()]
        stars = tuple(position + 1 for position in starred)
        return self.add(ir.Call(self.line, self.temporary(), operands, tuple(named), method, starred=stars))

    def _callee(self, node: ast.expr) -> tuple[Atom, str]:
        if not isinstance(node, ast.Attribute):
            return self.expression(node), ""
        receiver = self.expression(node.value)
        if isinstance(receiver, Const) and not receiver.literal:
            return self.attribute(receiver, node.attr), ""
        return receiver if node.attr in _READS_ONLY else self.changed(receiver), node.attr

    def _definition(self, value: Any) -> FunctionNode | None:
        if isinstance(value, Closure):
            return value.node
        return syntax_of(value) if isinstance(value, FunctionType) and not is_library(value) else None

    def _spread_for(self, value: Any, args: list[Atom], starred: list[int], named: Named) -> list[Atom] | None:
        """``f(*xs)``, where `xs` can have only one length if the call is to work."""
        node = self._definition(value)
        if node is None or node.args.vararg or len(starred) > 1:
            return None
        names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args) if arg.arg not in named]
        at, sequence = starred[0], self.run(runtime.sequence, args[starred[0]])
        defaults = self._defaults(value)
        count = len(names) - len(args) + 1
        if at + 1 < len(args) or not any(name in defaults for name in names[at:]):
            return [*args[:at], *self.unpack(sequence, count), *args[at + 1 :]]
        self.effect(f"assert len({{0}}) <= {count}, 'too many arguments'", [sequence])
        return args[:at] + [
            self.run(library.python.item_or, sequence, literal(i), defaults[name])
            if name in defaults
            else self.item(sequence, literal(i))
            for i, name in enumerate(names[at:])
        ]

    def _keywords(self, given: Atom, value: Any, count: int, named: Named) -> Named:
        if isinstance(given, Var) and given.fields is not None:
            return given.fields
        node = self._definition(value)
        if node is None or node.args.kwarg:
            raise self.line.refusal("`**` is supported only in calls of your own functions with named parameters.")
        names = [arg.arg for arg in (*node.args.args[count:], *node.args.kwonlyargs) if arg.arg not in named]
        defaults = self._defaults(value)
        self.run(runtime.check_keywords, given, literal(tuple(names)))
        return {
            name: self.method(given, "get", literal(name), defaults[name])
            if name in defaults
            else self.item(given, literal(name))
            for name in names
        }

    def call(self, function: Atom, args: list[Atom], named: Named | None = None) -> Atom:
        named = named or {}
        if isinstance(function, Var):
            if not self.escaped:
                return self.opaque(function, args, named)
            return self._dispatch(function, [*self.escaped], args, named)
        value = function.value
        for attempt in (self._folded, self._templated, self.operation, self._unwrapped):
            result = attempt(function, args, named)
            if result is not None:
                return result
        if isinstance(value, Closure):
            return self.inline(value, args, named)
        entry = library.entry_for(value, self.namespace)
        if entry.equivalent is not None and any(map(_is_function, (*args, *named.values()))):
            return self.inline(entry.equivalent, args, named)  # now, while a closure's variables have today's values
        failure = None
        if isinstance(value, FunctionType) and not is_library(value) and entry is library.UNLISTED:
            if value.__module__ == runtime.__name__:
                return self.opaque(function, args, named)
            try:
                with self.tentatively():
                    return self.inline(value, args, named)
            except Unsupported as error:
                if any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(value)):
                    raise
                failure = error
        return self.opaque(function, args, named, failure)

    def enter(self, function: Const, args: list[Atom], named: Named) -> Atom:
        """Lower the function that is differentiated. What is unsupported in it is refused, whatever depends on it."""
        result = self.call(function, args, named)
        last = self.block[-1] if self.block else None
        if isinstance(last, ir.Call) and last.function is function.value and last.failure is not None:
            raise last.failure
        return result

    def given(self, value: Any) -> Atom:
        return self._default({"default": value}, "default")

    def opaque(self, function: Atom, args: list[Atom], named: Named, failure: Unsupported | None = None) -> Var:
        operands = [function, *args, *named.values()]
        if any(isinstance(each, Const) and isinstance(each.value, Closure) for each in operands):
            raise failure or self.line.refusal(f"{function.text} is given a local function, and has no rule or source.")
        return self.add(ir.Call(self.line, self.temporary(), operands, tuple(named), failure=failure))

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """Leave no trace of code that turns out to be unsupported."""
        block, length, env, line = self.block, len(self.block), dict(self.env), self.line
        try:
            yield
        except Unsupported:
            self.block, self.env, self.line = block, env, line
            del block[length:]
            raise

    def _dispatch(self, function: Var, candidates: list[Const], args: list[Atom], named: Named) -> Atom:
        """Call a function that is known only when the program runs, by asking which of the known ones it is."""
        if not candidates:
            return self._refuse_later(self.line.refusal(f"it is not known which function {function.text} is."))
        candidate, *others = candidates
        local = isinstance(candidate.value, Closure)

        def call() -> Atom:
            try:
                if local and candidate.value.varies:
                    raise self.line.refusal("a function made in a loop or branch is called through a variable.")
                with self.tentatively():
                    return self.call(candidate, args, named)
            except Unsupported as error:
                return self._refuse_later(error)

        test = self.plain("{0} == {1}", [function, candidate], "bool")
        return self.branch(test, call, lambda: self._dispatch(function, others, args, named))

    def _refuse_later(self, error: Unsupported) -> Atom:
        self.effect("rt.refuse({0})", [literal(str(error))])
        return NONE

    def _folded(self, function: Const, args: list[Atom], named: Named) -> Atom | None:
        value, first = function.value, args[0] if args else NONE
        if value is len and isinstance(first, Var) and first.items is not None:
            return literal(len(first.items))
        if value is next and isinstance(first, Var) and first.iterator:
            return self.inline(library.python.next_, args, named)
        if value is library.unsupported and isinstance(first, Const):
            return self._refuse_later(self.line.refusal(f"{first.value} is not supported."))
        if isinstance(value, BuiltinMethodType) and value in (np.add.at, np.subtract.at) and len(args) == 3:
            parts = args[1].items if isinstance(args[1], Var) else None
            index = ir.Index([args[1]]) if parts is None else ir.Index(list(parts), True)
            added = args[2] if value == np.add.at else self.run(ops.negative, args[2])
            return self.add(ir.Store(self.line, None, [first, added], index, "at")) or NONE
        if value is dict and not args:
            return self.mapping([literal(name) for name in named], list(named.values()))
        if isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            return self._named_tuple(function, args, named)
        if library.entry_for(value, self.namespace).foldable:
            given = [x if isinstance(x, Const) else x.constant for x in (*args, *named.values())]
            values = [x.value for x in given if x is not None and not isinstance(x.value, Closure)]
            if len(values) == len(given):
                return self._static(value(*values[: len(args)], **dict(zip(named, values[len(args) :], strict=True))))
        return None

    def _static(self, value: Any) -> Atom:
        if isinstance(value, tuple):
            return self.sequence("tuple", [self._static(item) for item in value])
        return _literal_of(value) or self.namespace.constant(value)

    def _named_tuple(self, function: Const, args: list[Atom], named: Named) -> Atom:
        kind = function.value
        given = {**dict(zip(kind._fields, args, strict=False)), **named}
        items = [given.get(name) or self._default(kind._field_defaults, name) for name in kind._fields]
        result = self.sequence("tuple", items)
        build = self.block[-1]
        assert isinstance(build, ir.Build)
        build.template, build.names = function.text + build.template, kind._fields
        return result

    def _templated(self, function: Const, args: list[Atom], named: Named) -> Atom | None:
        template = library.template_for(function.value, self.mode)
        if template is None:
            return None
        node = syntax_of(template)
        assert isinstance(node, ast.FunctionDef)
        result, *names = (arg.arg for arg in node.args.args)
        defaults = {}
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(function.value).parameters.values()
            renamed = dict(zip((p.name for p in parameters), names, strict=False))
            named = {renamed.get(name, name): atom for name, atom in named.items()}
            defaults = {
                renamed[p.name]: p.default for p in parameters if p.default is not p.empty and p.name in renamed
            }
        given = {**dict(zip(names, args, strict=False)), **named}
        missing = [name for name in names if name not in given and name not in defaults]
        if len(args) > len(names) or missing or given.keys() - set(names):
            raise self.line.refusal(
                f"the call does not fit the rule {template.__name__}({result}, {', '.join(names)})."
            )
        operands = [given.get(name) or self._default(defaults, name) for name in names]
        keywords = {new: old for old, new in (renamed if defaults or named else {}).items()}
        slots = [f"{{{i}}}" if i < len(args) else f"{keywords.get(name, name)}={{{i}}}" for i, name in enumerate(names)]
        snippet = self.snippet(node.body, {"d", result, *names}, lambda name: self.free_name(template, name))
        code = f"{function.text}({', '.join(slots)})"
        extra = list(snippet.names.values())
        return self.add(ir.Custom(self.line, self.temporary(), operands + extra, code, snippet, result, names))

    def operation(self, function: Const, args: list[Atom], named: Named) -> Atom | None:
        """A call of a function that is one of the vocabulary's operations, with the same parameters."""
        op = library.entry_for(function.value, self.namespace).op
        if op is None:
            return None
        if named.get("out", NONE) is not NONE:
            result = self.call(function, args, {name: atom for name, atom in named.items() if name != "out"})
            self.add(ir.Store(self.line, None, [named["out"], result], ir.Index([literal(...)])))
            return named["out"]
        if op is not function.value and len(args) > len(op.required) + min(len(op.defaults), 1):
            return None  # NumPy's further positional parameters are not the operation's
        try:
            bound = op.bind(*args, **named)
        except TypeError:
            return None
        operands = [each if isinstance(each, Var | Const) else self._static(each) for each in bound]
        names = (*op.required, *op.defaults)
        slots = [f"{{{i}}}" for i in range(len(args))] + [f"{name}={{{names.index(name)}}}" for name in named]
        template = "" if op is function.value else f"{function.text}({', '.join(slots)})"
        if op is ops.getitem:
            return self.item(*operands)
        return self.add(ir.Apply(self.line, self.temporary(), operands, template, op))

    def _unwrapped(self, function: Const, args: list[Atom], named: Named) -> Atom | None:
        """Bound methods, partial functions and objects that can be called."""
        value = function.value
        if value is functools.partial and args:
            return self.inline(library.python.partial, args, named)
        if isinstance(value, functools.partial):
            given = [self.outside((id(value), i), lambda i=i: value.args[i], "given") for i in range(len(value.args))]  # type: ignore[misc]
            fixed = {name: self._default(value.keywords, name) for name in value.keywords}
            return self.call(self.namespace.constant(value.func), [*given, *args], {**fixed, **named})
        if isinstance(value, MethodType) and not is_library(value.__func__):
            return self.call(
                self.namespace.constant(value.__func__), [self.namespace.constant(value.__self__), *args], named
            )
        method = getattr(type(value), "__call__", None)  # noqa: B004
        if (
            isinstance(method, FunctionType)
            and not is_library(method)
            and not method.__module__.startswith("gradsight.")
        ):
            return self.call(self.namespace.constant(method), [function, *args], named)
        return None

    def _default(self, defaults: dict[str, Any], name: str) -> Atom:
        value = defaults[name]
        key = (id(value), name)
        return _literal_of(value) or self.outside(key, lambda: value, name)

    def _defaults(self, function: FunctionType | Closure) -> Named:
        if isinstance(function, Closure):
            return function.defaults
        code = function.__code__
        names = code.co_varnames[: code.co_argcount][::-1]
        values = {
            **dict(zip(names, (function.__defaults__ or ())[::-1], strict=False)),
            **(function.__kwdefaults__ or {}),
        }
        return {name: self._default(values, name) for name in values}

    def _parameters(
        self, function: FunctionType | Closure, node: FunctionNode, args: list[Atom], named: Named
    ) -> Named:
        spec = node.args
        names = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        every = names + [arg.arg for arg in spec.kwonlyargs]
        extra = {name: atom for name, atom in named.items() if name not in every}
        bound = {**self._defaults(function), **dict(zip(names, args, strict=False)), **named}
        surplus = (len(args) > len(names) and not spec.vararg) or (extra and not spec.kwarg)
        if surplus or any(name not in bound for name in every) or named.keys() & set(names[: len(args)]):
            title = getattr(node, "name", "lambda").rstrip("_")
            raise Mismatch(self.line.refusal(f"the call does not fit {title}({ast.unparse(spec)}).").args[0])
        bound = {name: bound[name] for name in every}
        if spec.vararg:
            bound[spec.vararg.arg] = self.sequence("tuple", args[len(names) :])
        if spec.kwarg:
            bound[spec.kwarg.arg] = keywords = self.mapping([literal(name) for name in extra], list(extra.values()))
            keywords.fields = extra
        return bound

    def inline(self, function: Any, args: list[Atom], named: Named) -> Atom:
        node = function.node if isinstance(function, Closure) else syntax_of(function)
        if node is None:
            name = getattr(function, "__name__", "")
            raise self.line.refusal(
                f"the source of {name} cannot be found, or has changed since it was loaded. {library.advice(name)}"
            )
        bound = self._parameters(function, node, args, named)
        functions = {name: atom for name, atom in bound.items() if isinstance(atom, Const) and not atom.literal}
        key = (function, *(id(atom.value) for atom in functions.values()))
        callers = [procedures for entered, procedures in self._stack if entered == key]
        if not callers:
            if len(self._stack) > _DEEPEST:
                raise self.line.refusal("a recursive call is given a new function each time.")
            return self._body(function, node, bound, key)
        procedures = callers[0]
        passed = {name: atom for name, atom in bound.items() if name not in functions}
        if key not in procedures:
            parameters = {name: Var(self.namespace.fresh(name), (key, name)) for name in passed}
            name = self.namespace.fresh(getattr(node, "name", "function"))
            procedure = procedures[key] = ir.Procedure(name, list(parameters.values()))
            before = dict(self.env)
            with self.writing() as procedure.body:
                procedure.result = self._body(function, node, {**functions, **parameters}, key)
            if any(self.env[each] is not atom for each, atom in before.items()):
                raise self.line.refusal("a recursive function assigns a `nonlocal` variable. Return the value instead.")
        self.escape(*passed.values())
        return self.add(ir.Invoke(self.line, self.temporary(), list(passed.values()), procedures[key]))

    def _body(self, function: FunctionType | Closure, node: FunctionNode, bound: Named, key: Any) -> Atom:
        body = node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node)]
        borrowed = {name for each in own_nodes(body) if isinstance(each, ast.Nonlocal) for name in each.names}
        names = {*bound, *assigned_names(body)} - borrowed
        if isinstance(function, Closure):
            frame = self.new_frame(function.frame.function, function.frame.lines, names, function.frame)
        else:
            frame = self.new_frame(function, text_of(function).split("\n"), names, None)
        lent = {name for each in ast.walk(node) if isinstance(each, ast.Nonlocal) for name in each.names}
        self.nonlocals += [(frame, name) for name in sorted(lent & names)]
        self._stack.append((key, {}))
        try:
            with self.inside(frame):
                for each in own_nodes(body):  # even where it is never reached, it makes the function a generator
                    if isinstance(each, ast.Yield | ast.YieldFrom):
                        self.locate(each)
                        self.expression(each)
                self.set_flags(FALSE, "$skip", "$stop", "$done")
                self.set_flags(NONE, "$result")
                for name, atom in bound.items():
                    self.bind(name, atom, copy=False)
                self.statements(body)
                return self.flag("$result")
        finally:
            self._stack.pop()

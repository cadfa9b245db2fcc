"""Compiles a function's source anew, so that it tells `hooks` of all that it reads, writes and calls.

    a.b      becomes  hooks.attributes(a).b
    a[i]     becomes  hooks.items(a)[i]
    f(x)     becomes  hooks.callee(f)(hooks.argument(x))
    a + b    becomes  hooks.operate("add", a, b)
    f"{a}"   becomes  f"{hooks.use(a)}"

A value is "used" if code without hooks may look into it, as formatting does. Every value counts as used
unless it is only "handed on": assigned, passed or returned. A statement that is not in `_STATEMENTS` is refused.
"""

import ast
import copy
import linecache
import pickle
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

_HOOKS = "<the hooks of isaac_collect>"  # a constant that stands in for them, so that no name is needed
_STATEMENTS = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete, ast.Expr, ast.Return, ast.FunctionDef, ast.Global),
    *(ast.If, ast.For, ast.While, ast.With, ast.Try, ast.Raise, ast.Assert, ast.Pass, ast.Break, ast.Continue),
)
OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"},
}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
# The fields of a node that are only handed on, and those that are only iterated over or tested for truth
_HANDED_ON: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ast.Expr, ast.NamedExpr, ast.DictComp), ("value",)),
    **{ast.Slice: ("lower", "upper", "step"), ast.IfExp: ("body", "orelse"), ast.ListComp: ("elt",)},
}
_PEEKED_AT: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ast.If, ast.IfExp, ast.While, ast.Assert), ("test",)),
    **{ast.For: ("iter",), ast.comprehension: ("iter",), ast.Starred: ("value",)},
}
_NEVER_WRAPPED = (ast.Constant, ast.Starred, ast.Slice, ast.FormattedValue, ast.JoinedStr)
# The other special methods return to C code, which uses the result.
_RETURN_TO_PYTHON = ("__getattr__", "__getattribute__", "__getitem__", "__call__")


def _hook(name: str, *args: ast.expr) -> ast.Call:
    """Returns the syntax tree of the call `hooks.name(*args)`."""
    call = ast.Call(ast.Attribute(ast.Constant(_HOOKS), name, ast.Load()), list(args), [])
    located = [x for x in args if hasattr(x, "lineno")]
    if located:
        ast.copy_location(call, located[0])
    return call


def _is_single_target(target: ast.expr) -> bool:
    return not isinstance(target, ast.Tuple | ast.List)


def _names_bound_by(node: ast.AST) -> Iterator[str]:
    """Yields the names that a statement assigns to or deletes, apart from those of the statements within it."""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    if isinstance(node, ast.FunctionDef | ast.ExceptHandler) and node.name:
        yield node.name
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _names_bound_by(child)


class _Rewriter(ast.NodeTransformer):
    """Puts the hooks into a module's syntax tree. `visit` wraps each value in `use`, and `_handed_on` does not."""

    def __init__(self) -> None:
        self._functions: list[tuple[str, set[str]]] = []  # those around the current node, each with its globals

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.stmt) and self._functions and (reason := self._obstacle(node)):
            return [ast.copy_location(ast.Expr(_hook("refuse", ast.Constant(reason))), node), node]
        is_value = isinstance(node, ast.expr) and not isinstance(node, _NEVER_WRAPPED)
        if is_value and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return _hook("use", super().visit(node))
        return super().visit(node)

    def _obstacle(self, statement: ast.stmt) -> str | None:
        """Returns why a statement in a function cannot be followed, or None."""
        if not isinstance(statement, _STATEMENTS):
            return f"has a statement that we cannot follow ({type(statement).__name__.lower()})"
        _, global_names = self._functions[-1]
        if global_names and (assigned := global_names & set(_names_bound_by(statement))):
            return f"assigns to the global `{min(assigned)}`"
        return None

    def _handed_on(self, node: Any) -> Any:
        """Rewrites the inside of an expression whose value is only passed on, and is not read."""
        if node is None:
            return None
        return super().visit(node)

    def _peeked_at(self, node: Any) -> Any:
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):  # the starred target of an unpacking
            return self.visit(node)
        return _hook("peek", self._handed_on(node))

    def generic_visit(self, node: Any) -> Any:
        """Wraps each value within the node in `use`, but for the fields that the tables above name."""
        fields = {name: self._handed_on(getattr(node, name)) for name in _HANDED_ON.get(type(node), ())}
        fields |= {name: self._peeked_at(getattr(node, name)) for name in _PEEKED_AT.get(type(node), ())}
        vars(node).update(dict.fromkeys(fields))
        super().generic_visit(node)
        vars(node).update(fields)
        return node

    def _operation(self, name: str, node: ast.AST, *operands: ast.expr) -> ast.Call:
        return ast.copy_location(_hook("operate", ast.Constant(name), *map(self._handed_on, operands)), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.Call:
        return self._operation(OPERATORS[type(node.op)], node, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.USub) and not isinstance(node.operand, ast.Constant):
            return self._operation("neg", node, node.operand)
        node.operand = self._peeked_at(node.operand) if isinstance(node.op, ast.Not) else self.visit(node.operand)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.BoolOp:
        node.values = [*map(self._peeked_at, node.values[:-1]), self._handed_on(node.values[-1])]
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.Dict:
        # Without a key, the value is a `**mapping`.
        node.values = [self._handed_on(x) if key else self._peeked_at(x) for key, x in zip(node.keys, node.values)]
        node.keys = [key and self.visit(key) for key in node.keys]
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        node.decorator_list = [_hook("callee", self._handed_on(x)) for x in node.decorator_list]
        self._visit_defaults(node.args)
        declarations = [x for x in ast.walk(node) if isinstance(x, ast.Global)]
        self._functions.append((node.name, {name for x in declarations for name in x.names}))
        node.body = self.generic_visit(ast.Module(node.body, [])).body
        self._functions.pop()
        return node

    visit_AsyncFunctionDef = visit_FunctionDef  # type: ignore[assignment]

    def visit_Lambda(self, node: ast.Lambda) -> ast.Lambda:
        self._visit_defaults(node.args)
        node.body = self._handed_on(node.body)
        return node

    def _visit_defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = [self._handed_on(x) for x in arguments.defaults]
        arguments.kw_defaults = [self._handed_on(x) for x in arguments.kw_defaults]

    def visit_Attribute(self, node: ast.Attribute, hook: str = "attributes") -> ast.Attribute:
        node.value = _hook(hook, self._handed_on(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript, hook: str = "items") -> ast.Subscript:
        node.value = _hook(hook, self._handed_on(node.value))
        node.slice = self._handed_on(node.slice)
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        node.func = _hook("callee", self._handed_on(node.func))
        node.args = [self._argument(x) for x in node.args]
        for keyword in node.keywords:
            if keyword.arg:
                keyword.value = self._argument(keyword.value)
            else:  # `**mapping` reads the mapping.
                keyword.value = self._peeked_at(keyword.value)
        return node

    def _argument(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred | ast.Constant):
            return self._handed_on(node)
        return _hook("argument", self._handed_on(node))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """Rewrites a comparison. A single `is` uses neither side, and a single `in` is a look-up of an item."""
        operator, *others = node.ops
        if others:
            return self.generic_visit(node)
        if type(operator) in _COMPARISONS:
            return self._operation(_COMPARISONS[type(operator)], node, node.left, node.comparators[0])
        node.left = self._handed_on(node.left)
        right = self._handed_on(node.comparators[0])
        if isinstance(operator, ast.In | ast.NotIn):
            right = _hook("items", right)
        node.comparators = [right]
        return node

    def visit_Tuple(self, node: Any) -> Any:
        node.elts = [self._handed_on(x) for x in node.elts]
        return node

    visit_List = visit_Tuple

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        if all(map(_is_single_target, node.targets)):
            node.value = self._handed_on(node.value)
        else:  # Unpacking reads the value.
            node.value = self._peeked_at(node.value)
        node.targets = [self.visit(x) for x in node.targets]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AnnAssign:
        node.value = self._handed_on(node.value)
        node.target = self.visit(node.target)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        """Rewrites `x += y`, which computes with its target too."""
        if isinstance(node.target, ast.Name):
            before = ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
            after = self._operation(f"i{OPERATORS[type(node.op)].rstrip('_')}", node, before, node.value)
            return ast.copy_location(ast.Assign([node.target], after), node)
        node.value = self._handed_on(node.value)
        if isinstance(node.target, ast.Attribute):
            self.visit_Attribute(node.target, "used_attributes")
        else:
            self.visit_Subscript(node.target, "used_items")
        return node

    def visit_Return(self, node: ast.Return) -> ast.Return:
        name, _ = self._functions[-1]
        if name.startswith("__") and name.endswith("__") and name not in _RETURN_TO_PYTHON:
            return self.generic_visit(node)
        node.value = self._handed_on(node.value)
        return node


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yields the code object, and all that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _by_place(module: CodeType) -> dict[tuple[str, int], list[CodeType]]:
    """Returns a module's code objects by qualified name and first line."""
    found = defaultdict(list)
    for code in codes_in(module):
        found[code.co_qualname, code.co_firstlineno].append(code)
    return found


@cache
def _parsed(file: str) -> tuple[ast.Module, dict[tuple[str, int], list[CodeType]]]:
    """Returns a file's syntax tree, and the plain code of its functions. Without a valid source, both are empty."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
        return tree, _by_place(compile(tree, file, "exec", dont_inherit=True))
    except SyntaxError:
        return ast.Module([], []), {}


def _around(body: list[ast.stmt], line: int) -> list[ast.stmt]:
    """Returns rewritten copies of the statements that hold a line. Of a class, it keeps only those within it."""
    kept: list[ast.stmt] = []
    for node in body:
        first_line = min(x.lineno for x in (node, *getattr(node, "decorator_list", ())))
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            kept.append(node)
        elif not first_line <= line <= (node.end_lineno or line):
            continue
        elif isinstance(node, ast.ClassDef) and line > node.lineno:
            kept.append(cls := copy.copy(node))
            cls.body = _around(node.body, line) or [ast.Pass()]
        else:
            kept.append(_Rewriter().visit(pickle.loads(pickle.dumps(node))))  # a quick deep copy
    return kept


def _rewritten_code(code: CodeType, file: str) -> CodeType | None:
    """Returns a function's code, compiled anew with hooks.

    Code objects compare by value, so a function that was edited or moved since its import is not found.
    """
    place = code.co_qualname, code.co_firstlineno
    with warnings.catch_warnings(action="ignore"):
        tree, plain = _parsed(file)
        if code not in plain.get(place, ()):
            return None
        module = ast.fix_missing_locations(ast.Module(_around(tree.body, code.co_firstlineno), []))
        candidates = _by_place(compile(module, file, "exec", dont_inherit=True))[place]
    if len(candidates) != len(plain[place]):
        return None
    return candidates[plain[place].index(code)]


def _bind_hooks(hooks: object, code: CodeType) -> CodeType:
    """Returns the code with `hooks` in place of the constant that stands in for them."""
    constants = [_bind_hooks(hooks, x) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.replace(co_consts=tuple(hooks if isinstance(x, str) and x == _HOOKS else x for x in constants))


@cache
def rewritten(code: CodeType, file: str, hooks: object) -> CodeType | None:
    """Returns the code with hooks, or None if its source is not at hand.

    Equal code in two files compares equal, so the cache needs the file.
    """
    new_code = _rewritten_code(code, file)
    if new_code is None:
        return None
    return _bind_hooks(hooks, new_code)

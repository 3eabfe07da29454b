"""Reads the text form. Its grammar is Python's, with `graph` for `def` and backquotes round awkward names."""

from __future__ import annotations

import ast
import operator
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netkiln import ir
from netkiln.errors import Error, ModelError
from netkiln.ir import dims
from netkiln.ir.dtypes import BY_NAME
from netkiln.ir.fields import instance_of
from netkiln.ir.text import WORDS

_MISTAKES = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)
_MOST_TERMS, _MOST_BITS = 64, 256
_QUOTED = "__quoted_"
_TOKENS = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*|`([^`\n]*)`|(?<=\w)(\[\])""")
_HEADER = re.compile(r"^( *)graph\b *(\w*)\(([^#]*?)\) *->(.*?):", re.MULTILINE)
_INFIX: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: lambda a, b: ir.equal(a, b),
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
}


def parse(text: str, constants: Mapping[str, ir.Array] | None = None) -> ir.Graph:
    """The graph that the text spells. `constants` supplies the arrays that it names, or leaves out as `...`."""
    try:
        statements = _statements(text)
        if len(statements) != 1 or not isinstance(statements[0], ast.FunctionDef):
            raise ModelError("the text must hold one graph")
        return _Parser(constants or {}).graph(statements[0], None)
    except _MISTAKES as error:
        raise ModelError(f"the text is not a graph: {error}") from None


def parse_type(text: str) -> ir.Type:
    """A type such as "f32[batch, 3]"."""
    match _statements(str(text)):
        case [ast.Expr(ast.Subscript() | ast.Call() as spelled)] if isinstance(
            type := _Parser({}).field(spelled), ir.Type
        ):
            return type
    raise ModelError(f'"{text}" is not a type such as "f32[batch, 3]"')


def _statements(text: str) -> list[ast.stmt]:
    source = _TOKENS.sub(_unquoted, textwrap.dedent(text.removeprefix("\ufeff")))
    source = _HEADER.sub(lambda m: f"{m[1]}def {m[2] or 'graph'}({m[3]}) -> ({m[4]}):", source)
    try:
        return ast.parse(source).body
    except SyntaxError as error:
        raise ModelError(f"line {error.lineno}: {error.msg}") from None
    except (MemoryError, RecursionError):  # how Python's parser reports a full stack
        raise ModelError("the text is nested too deeply") from None


def _infix(sign: ast.AST, a: Any, b: Any) -> Any:
    """Refuses the few spellings with which a short text could fill the memory."""
    if not isinstance(a, ir.Value) and not isinstance(b, ir.Value):
        if any(isinstance(x, tuple | str | bytes) for x in (a, b)):
            raise ModelError("arithmetic on a list or a string has no meaning here")
        is_long = any(len(dims.terms(x)) > _MOST_TERMS for x in (a, b) if isinstance(x, ir.Expr))
        is_power = isinstance(sign, ast.Pow) and isinstance(a, int) and isinstance(b, int)
        if (is_long and isinstance(sign, ast.Mult)) or (is_power and b * a.bit_length() > _MOST_BITS):
            raise ModelError("this arithmetic gives too large a result")
    return _INFIX[type(sign)](a, b)


def _unquoted(token: re.Match[str]) -> str:
    if token[1] is None:
        return "[()]" if token[2] else token[0]  # Python has no empty subscript for a scalar's type
    name = re.sub(r"\\U([0-9a-f]{8})", lambda escape: chr(int(escape[1], 16)), token[1])
    return _QUOTED + name.encode(errors="surrogatepass").hex()


def _name(word: str) -> str:
    return bytes.fromhex(word.removeprefix(_QUOTED)).decode(errors="surrogatepass") if _QUOTED in word else word


def _names(target: ast.expr | None) -> list[str]:
    return [_name(ast.unparse(item)) for item in (target.elts if isinstance(target, ast.Tuple) else [target]) if item]


@dataclass
class _Parser:
    constants: Mapping[str, ir.Array]
    symbols: dict[str, ir.Dim] = field(default_factory=lambda: {str(ir.RUN_COUNT): ir.RUN_COUNT})
    scope: dict[str, Any] = field(default_factory=dict)
    annotations: dict[str, ast.expr] = field(default_factory=dict)

    def graph(self, definition: ast.FunctionDef, parent: ir.Builder | None) -> ir.Graph:
        with ir.Builder(parent=parent) as builder:
            for argument in definition.args.args:
                name, type = _name(argument.arg), argument.annotation and self.field(argument.annotation)
                if not isinstance(type, ir.Type):
                    raise ModelError(f'the input "{name}" needs a type, such as f32[n, 3]')
                self.scope[name] = builder.input(name, type)
            for statement in definition.body:
                try:
                    self.statement(statement, builder)
                except (Error, *_MISTAKES) as error:
                    raise ModelError(f"line {statement.lineno}: {error}") from None
            return builder.finish({name: self.named(name) for name in _names(definition.returns)})

    def statement(self, statement: ast.stmt, builder: ir.Builder) -> None:
        match statement:
            case ast.FunctionDef(name=name):
                self.scope[name] = _Parser(self.constants, self.symbols).graph(statement, builder)
            case ast.AnnAssign(target, annotation, source):
                self.annotations[_names(target)[0]] = annotation
                if source is not None:
                    self.assign(_names(target), source, builder)
            case ast.Assign([target], source):
                self.assign(_names(target), source, builder)
            case ast.Expr(source):
                self.operand(source)
            case ast.Pass():
                pass
            case _:
                raise ModelError("this is not an assignment")

    def assign(self, names: list[str], source: ast.expr, builder: ir.Builder) -> None:
        elided = isinstance(source, ast.Constant) and source.value is ...
        with builder.at(ir.Origin(names[0], "text")):
            results = self.named(names[0]) if elided else self.operand(source)
        for name, result in zip(names, results if isinstance(results, tuple) else [results], strict=True):
            self.scope[name] = value = ir.as_value(result)
            value.name = value.name or name
            if (annotation := self.annotations.pop(name, None)) is not None and value.node and value.node.defines:
                self.learn_sizes(annotation, value)

    def learn_sizes(self, annotation: ast.expr, value: ir.Value) -> None:
        """Let the names in an annotation stand for the sizes that the value's node has just defined."""
        assert value.node is not None
        for written, size in zip(self.field(annotation).dims(), value.type.dims(), strict=False):
            if isinstance(written, ir.Symbol) and size in value.node.defines:
                self.symbols[written.name] = size

    def named(self, name: str) -> Any:
        if name not in self.scope and name not in self.constants:
            raise ModelError(f'"{name}" is not defined')
        return self.scope[name] if name in self.scope else ir.constant(self.constants[name])

    def operand(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Name(word) if word not in WORDS:
                name = _name(word)
                is_size = name in self.symbols and name not in self.scope
                return self.symbols[name] if is_size else self.named(name)
            case ast.Call(ast.Name(word)) if word in BY_NAME:
                return ir.constant(self.field(expression))
            case ast.Call(ast.Attribute(ast.Call() as call, "using"), [], tags):
                return self.apply(call, **self.keywords(tags))
            case ast.Call():
                return self.apply(expression)
            case ast.Subscript(source, key):
                return self.operand(source)[self.field(key)]
        return self.compound(expression, self.operand)

    def apply(self, call: ast.Call, **tags: Any) -> ir.Value | tuple[ir.Value, ...]:
        op, inputs = self.operator(call), [self.operand(x) for x in call.args]
        if isinstance(op, ir.Where):
            inputs[1:] = ir.promote(*inputs[1:])
        results = ir.current_builder().add(op, op.coerce(inputs), **tags)
        return results[0] if len(results) == 1 else results

    def operator(self, call: ast.Call) -> ir.Op:
        name = _names(call.func)[0]
        if (kind := ir.OPERATORS.get(name) or ir.OPERATORS.get(name.removesuffix("_"))) is None:
            raise ModelError(f'no operator is called "{name}"')
        op: ir.Op = instance_of(kind, self.keywords(call.keywords))
        return op

    def keywords(self, keywords: list[ast.keyword]) -> dict[str, Any]:
        return {str(keyword.arg): self.field(keyword.value) for keyword in keywords}

    def field(self, expression: ast.expr) -> Any:
        match expression:
            case ast.Name("unknown"):
                return ir.UnknownType()
            case ast.Name(word) if word in BY_NAME:
                return BY_NAME[word]
            case ast.Name(word) if isinstance(self.scope.get(word), ir.Graph):
                return self.scope[word]
            case ast.Name(word) if word not in WORDS:
                return self.symbols.setdefault(_name(word), ir.symbol(_name(word)))
            case ast.Subscript(ast.Name(word), sizes) if word in BY_NAME:
                shape = self.field(sizes)
                shape = shape if isinstance(shape, tuple) else (shape,)
                return ir.UnknownType(BY_NAME[word]) if shape == (...,) else ir.TensorType(BY_NAME[word], shape)
            case ast.Call(ast.Name("sequence"), [content, *empty]):
                element = self.field(content)
                return ir.SequenceType(element.dtype, getattr(element, "shape", None), bool(empty))
            case ast.Call(ast.Name("optional"), [content]):
                return ir.OptionalType(self.field(content))
            case ast.Call(ast.Name(word), [elements, *shape]) if word in BY_NAME:
                array = np.array(self.field(elements), BY_NAME[word])
                return array.reshape(self.field(shape[0])) if shape else array
            case ast.Call(ast.Name(word), [_, *_] as arguments) if word in dims.FUNCTIONS:
                return dims.FUNCTIONS[word](*map(self.field, arguments))
            case ast.Call():
                return self.operator(expression)
            case ast.Slice(start, stop, step):
                return slice(*(bound and self.field(bound) for bound in (start, stop, step)))
        return self.compound(expression, self.field)

    def compound(self, expression: ast.expr, part: Callable[[ast.expr], Any]) -> Any:
        """What operands and fields spell alike: literals, lists and infix arithmetic."""
        match expression:
            case ast.Constant(content):
                return content
            case ast.Name(word):
                return WORDS[word]
            case ast.List(items) | ast.Tuple(items):
                return tuple(map(part, items))
            case ast.UnaryOp(sign, operand) if type(sign) in _INFIX:
                return _INFIX[type(sign)](part(operand))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _INFIX:
                return _infix(sign, part(left), part(right))
        raise ModelError(f"{ast.unparse(expression)} has no meaning here")

"""Writes a custom tool's whole grammar as one terminal.

llguidance's lexer never goes back. Within a JSON string every escape starts with a backslash, so
with the grammar's own terminals, `.*` would take the start of the newline that follows it. One
terminal has no such edges. It is regular, so recursion becomes repetition where it can, and is
otherwise unrolled.
"""

from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.custom_tools.escaping import within_json
from draftwire_gateway.inputs.custom_tools.syntax import (
    Either,
    Expression,
    Grammar,
    Name,
    Regex,
    Repeat,
    Series,
    is_terminal,
    read_grammar,
)
from draftwire_gateway.inputs.lark import Lark, either

MAX_INPUT_GRAMMAR_LENGTH = 32 << 10
MAX_NESTING = 16

_EMPTY, _NOTHING = Series(), Either()


def write_input(lark: Lark, tool: str, source: str, *, in_json: bool) -> str:
    """The name of a terminal. With `in_json`, it matches the text as a JSON string escapes it."""
    try:
        if len(source) > MAX_INPUT_GRAMMAR_LENGTH:
            raise ValueError(f"it has over {MAX_INPUT_GRAMMAR_LENGTH} characters")
        return _Writer(lark, read_grammar(source), in_json).write()
    except ValueError as error:
        raise InvalidRequest(f"cannot follow the grammar of {tool}: {error}") from error
    except RecursionError as error:
        raise InvalidRequest(f"the grammar of {tool} nests too deep") from error


class _Writer:
    def __init__(self, lark: Lark, grammar: Grammar, in_json: bool) -> None:
        self._lark, self._in_json = lark, in_json
        self._definitions = {
            name: _without_side_recursion(name, body) for name, body in grammar.definitions.items()
        }
        self._terminals: dict[tuple[str, int], str | None] = {}
        self._recursive = self._recursive_references()
        self._ignored = ""
        if ignored := self._write(Either(tuple(grammar.ignored)), "IGNORED", MAX_NESTING):
            self._ignored = lark.terminal(f"{ignored}*")

    def write(self) -> str:
        for depth in range(MAX_NESTING + 1):  # Each is then only one level above what is written.
            start = self._named("start", depth)
        if start is None:
            raise ValueError("no text matches it")
        return self._lark.terminal(f"{self._ignored} {start}")

    def _recursive_references(self) -> set[tuple[str, str]]:
        """Some references, each from a name to a name, of which every cycle has one."""
        found: set[tuple[str, str]] = set()
        is_open: dict[str, bool] = {}

        def visit(name: str) -> None:
            if name not in self._definitions:
                raise ValueError(f"{name} is not defined")
            is_open[name] = True
            for other in _names_in(self._definitions[name]):
                if is_open.get(other):
                    found.add((name, other))
                elif other not in is_open:
                    visit(other)
            is_open[name] = False

        visit("start")
        return found

    def _named(self, name: str, depth: int) -> str | None:
        if name not in self._definitions:
            raise ValueError(f"{name} is not defined")
        if depth >= 0 and (name, depth) not in self._terminals:
            body = self._write(self._definitions[name], name, depth)
            self._terminals[name, depth] = body and self._lark.terminal(body)
        return self._terminals.get((name, depth))

    def _write(self, expression: Expression, owner: str, depth: int) -> str | None:
        """None if no text matches it within the depth. `owner` is the definition that has it."""
        ignored = "" if is_terminal(owner) else self._ignored
        match expression:
            case Regex(pattern):
                pattern = within_json(pattern) if self._in_json else pattern
                return f"({self._lark.terminal(f'/{pattern}/')} {ignored})"
            case Name(name):
                terminal = self._named(name, depth - ((owner, name) in self._recursive))
                return terminal and f"({terminal} {ignored if is_terminal(name) else ''})"
            case Series(items):
                parts = [self._write(item, owner, depth) for item in items]
                return None if None in parts else "(" + (" ".join(map(str, parts)) or '""') + ")"
            case Either(options):
                found = [part for each in options if (part := self._write(each, owner, depth))]
                return either(found) if found else None
            case Repeat(item, least, most):
                if most == 0 or (part := self._write(item, owner, depth)) is None:
                    return None if least else '("")'
                return f"({part}{{{least},{'' if most is None else most}}})"


def _names_in(expression: Expression) -> list[str]:
    match expression:
        case Name(name):
            return [name]
        case Series(parts) | Either(parts):
            return [name for part in parts for name in _names_in(part)]
        case Repeat(item):
            return _names_in(item)
    return []


def _without_side_recursion(name: str, body: Expression) -> Expression:
    """By Arden's rule, `a: a x | y` is `y x*`, and `a: x a | y` is `x* y`."""
    after, body = _split(name, body, 0)
    before, body = _split(name, body, -1)
    return Series((Repeat(before), body, Repeat(after)))


def _split(name: str, expression: Expression, side: int) -> tuple[Expression, Expression]:
    """What stands beside `name` where that is the first or last item, and all the other cases."""
    beside: Expression = _NOTHING
    others = expression
    match expression:
        case Name() if expression.name == name:
            beside, others = _EMPTY, _NOTHING
        case Repeat(item, 0, 1):
            beside, others = _split(name, Either((item, _EMPTY)), side)
        case Either(options) if options:
            besides, rest = zip(*(_split(name, each, side) for each in options), strict=True)
            beside, others = Either(tuple(b for b in besides if b != _NOTHING)), Either(rest)
        case Series(items) if items:
            edge = _split(name, items[side], side)
            if edge[0] != _NOTHING:
                beside, others = (
                    Series((*items[:-1], each) if side else (each, *items[1:])) for each in edge
                )
    return (beside, others) if beside != _NOTHING else (_NOTHING, expression)

"""Operators that join, split, normalise and match strings."""

from collections.abc import Callable
from functools import partial

from castiron.compiler import symbolic
from castiron.compiler.graph import flow, strings
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import Tensor
from castiron.compiler.ops.contrib import expect_attributes, positive
from castiron.compiler.ops.registry import lowering
from castiron.compiler.ops.text.automata import Matcher
from castiron.compiler.symbolic import Expr
from castiron.format.dtypes import DType

_Span = tuple[Expr, Expr]


@lowering("StringConcat")
def concatenate(node: Node, x: Tensor, y: Tensor) -> Tensor:
    shape = node.broadcast_shape(x.shape, y.shape)
    slot = strings.call(node, "concatenate_strings", views.broadcast_to(x, shape), views.broadcast_to(y, shape))
    return node.scope.tensor_in(slot, DType.string, shape)


@lowering("StringSplit")
def split(node: Node, x: Tensor) -> list[Tensor]:
    """Without a delimiter it splits at ASCII's white space. As in ONNX Runtime, an empty string has no parts."""
    scope, pair = (
        node.scope,
        strings.call(node, "split_strings", x, node.attribute("delimiter", ""), node.attribute("maxsplit", -1)),
    )
    parts = scope.tensor_in(flow.call(scope, "tuple_getitem", pair, 0), DType.string, [x.size, None])
    counts = scope.tensor_in(flow.call(scope, "tuple_getitem", pair, 1), INDEX, [x.size])
    return [views.reshape(parts, (*x.shape, parts.shape[1])), views.reshape(counts, x.shape)]


def _alphabet(locale: str) -> str:
    if locale in ("C", "POSIX"):
        return "ascii"
    return "turkic" if locale.replace("-", "_").partition("_")[0] in ("tr", "az", "crh", "ku") else "unicode"


@lowering("StringNormalizer")
def normalize(node: Node, x: Tensor) -> Tensor:
    """Case changes one character at a time, as in ONNX Runtime on Linux. The locale need not be installed."""
    node.require_rank(x, 1, 2)
    if x.rank == 2:
        node.require_equal(x.shape[0], 1, "the input's rows and 1")
    scope, alphabet = node.scope, _alphabet(node.attribute("locale", ""))

    def in_case(words: Tensor, action: str) -> Tensor:
        if action == "NONE":
            return words
        return scope.tensor_in(strings.call(node, "change_case", words, action, alphabet), DType.string, words.shape)

    words = strings.flat(x)
    if stop_words := node.attribute("stopwords", []):
        compared = "NONE" if node.attribute("is_case_sensitive", 0) else "LOWER"
        unwanted = in_case(scope.string_constant(stop_words), compared)
        kept = strings.call(node, "drop_strings", words, in_case(words, compared), unwanted)
        words = scope.tensor_in(kept, DType.string, [None])
    words = in_case(words, node.choice("case_change_action", "NONE", "LOWER", "UPPER"))
    return views.reshape(words, (*x.shape[:-1], words.size))


def _span(b: KernelBuilder, bounds: Tensor, index: Index) -> _Span:
    return b.index(bounds.load(b, index)), b.index(bounds.load(b, [index[0] + 1]))


@lowering("RegexFullMatch")
def full_match(node: Node, x: Tensor) -> Tensor:
    """See [regular expressions](classical_models.md#regular-expressions)."""
    characters, bounds = strings.encoded(node, x, DType.int32)
    matcher, result = Matcher(node, node.attribute("pattern"), characters), Output(DType.bool, [x.size])

    def match(b: KernelBuilder, index: Index) -> None:
        start, end = _span(b, bounds, index)
        result.store(b, index, matcher.longest(b, start, (start, end)).eq(b.integer(end)))

    Procedure([result], Phase(result.shape, match))
    return views.reshape(result, x.shape)


class _Tokens:
    """For each character, the length of the token that starts there, or 0. Each pass cuts the tokens further."""

    def __init__(self, characters: Tensor, bounds: Tensor, shortest: int) -> None:
        self.lengths, self._bounds, self._shortest = Output(INDEX, characters.shape), bounds, shortest

    def start(self, b: KernelBuilder, index: Index) -> None:
        start, end = _span(b, self._bounds, index)
        with b.loop(end, start) as place:
            self.lengths.store(b, [place], b.integer(symbolic.select(symbolic.equal(place, start), end - start, 0)))

    def refine(self, cut: Callable[[KernelBuilder, _Span], None], b: KernelBuilder, index: Index) -> None:
        start, end = _span(b, self._bounds, index)
        place = b.variable(b.integer(start))
        with b.repeat_while(lambda: place.get() < b.integer(end)):
            first = b.index(place.get())
            length = self.lengths.load(b, [first])
            with b.when(length > 0):
                self.lengths.store(b, [first], b.constant(0, INDEX))
                cut(b, (first, first + b.index(length)))
            place.set(b.integer(first) + b.maximum(length, 1))

    def _keep(self, b: KernelBuilder, start: Expr, end: Expr) -> None:
        with b.when(symbolic.at_least(end - start, self._shortest)):
            self.lengths.store(b, [start], b.integer(end - start))

    def keep_matches(self, matcher: Matcher, b: KernelBuilder, text: _Span) -> None:
        place = b.variable(b.integer(text[0]))
        with b.repeat_while(lambda: place.get() < b.integer(text[1])):
            start = b.index(place.get())
            end = b.index(matcher.longest(b, start, text))
            self._keep(b, start, end)
            place.set(b.integer(symbolic.select(symbolic.at_least(end - start, self._shortest), end, start + 1)))

    def drop_matches(self, matcher: Matcher, b: KernelBuilder, text: _Span) -> None:
        place, token = b.variable(b.integer(text[0])), b.variable(b.integer(text[0]))
        with b.repeat_while(lambda: place.get() < b.integer(text[1])):
            start = place.get()
            end = matcher.longest(b, b.index(start), text)
            place.set(b.maximum(end, start + 1))
            with b.when(end >= 0):
                self._keep(b, b.index(token.get()), b.index(start))
                token.set(place.get())
        self._keep(b, b.index(token.get()), text[1])


@lowering("com.microsoft.Tokenizer")
def tokenize(node: Node, x: Tensor) -> Tensor:
    """See [regular expressions](classical_models.md#regular-expressions)."""
    expect_attributes(node, mark=int, mincharnum=int, pad_value=str, separators=list[str], tokenexp=str)
    if x.dtype is not DType.string:
        node.fail(f"its input is {x.dtype}, where strings are needed")
    characters, bounds = strings.encoded(node, x, DType.int32)
    separators, shortest = node.attribute("separators", []), positive(node, "mincharnum")
    if separators == [""] or (not separators and node.attribute("tokenexp") == "."):
        lengths = views.filled(INDEX, characters.shape, shortest == 1)  # every character is a token, even a newline
    else:
        tokens = _Tokens(characters, bounds, shortest)
        cut = tokens.drop_matches if separators else tokens.keep_matches
        matchers = [Matcher(node, pattern, characters) for pattern in separators or [node.attribute("tokenexp")]]
        passes = (Phase([x.size], partial(tokens.refine, partial(cut, matcher))) for matcher in matchers)
        Procedure([tokens.lengths], Phase([x.size], tokens.start), *passes)
        lengths = tokens.lengths
    slot = strings.call(node, "cut_strings", x, lengths, node.attribute("pad_value"), node.attribute("mark"))
    rows = node.scope.tensor_in(slot, DType.string, [x.size, None])
    return views.reshape(rows, (*x.shape, rows.shape[1]))

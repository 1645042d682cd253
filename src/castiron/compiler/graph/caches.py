"""A state's value that a node appends to, such as a decoder's keys."""

from castiron.compiler import symbolic
from castiron.compiler.graph import flow
from castiron.compiler.graph.node import Node
from castiron.compiler.host import plan
from castiron.compiler.kernels import views
from castiron.compiler.kernels.fusion import KernelBuilder
from castiron.compiler.kernels.indexing import Index, Shape
from castiron.compiler.kernels.procedure import Output, Phase, Procedure
from castiron.compiler.kernels.tensor import External, Tensor
from castiron.compiler.symbolic import Expr, Size
from castiron.format.signatures import BUILTIN_PREFIX


class Buffer(Output):
    """A cache with its room."""

    used: Expr  # elements


class Cache(External):
    """A lowering gets one where it alone reads the value, and one of its results takes the value's place."""

    def __init__(self, past: External, *, grows_in_place: bool) -> None:
        super().__init__(past.dtype, past.shape, past.slot)
        self.grows_in_place = grows_in_place
        self.window = 0  # the rows that it needs in an engine that lets it slide
        self.grown: tuple[External, Output] | None = None  # the state's next value, and the buffer that holds it

    def appended(self, node: Node, parts: list[Tensor], shape: Shape, axis: int) -> Tensor:
        """Itself and then the parts, which together have this shape."""

        def append(part: Tensor, start: Expr) -> Phase:
            def body(b: KernelBuilder, index: Index) -> None:
                buffer.store(b, (*index[:axis], start + index[axis], *index[axis + 1 :]), part.load(b, index))

            return Phase(part.shape, body, is_light=True)

        buffer = self.buffer(node, shape, axis)
        starts = node.scope.running_totals([x.shape[axis] for x in (self, *parts)])[1:]
        Procedure([buffer], *map(append, parts, starts))
        return views.view(buffer, shape, tuple)

    def buffer(self, node: Node, shape: Shape, axis: int, rewrites: tuple[Size, Size] | None = None) -> Output:
        """Memory that starts with the value and has room for `shape`. The caller gives it its Procedure.

        `rewrites` has the first position that changes, and whether the old value can do without it if the call fails.
        """
        scope, length = node.scope, shape[axis]

        def ask_for_room() -> Expr:
            room = scope.symbol()
            scope.emit(plan.Call(BUILTIN_PREFIX + "room_for", (self.slot, symbolic.expr(axis), length), (room,)))
            return room.expr

        # Caches of one length get the same room, so that equal layers still share their kernels.
        room = scope.once(("room", length), ask_for_room)
        slot = flow.call(
            scope, "grow" if rewrites is None else "regrow", self.slot, axis, length, room, *rewrites or ()
        )
        buffer = Buffer(self.dtype, (*shape[:axis], room, *shape[axis + 1 :]))
        buffer.source, buffer.used = node.where, symbolic.product(shape)
        scope.slots[buffer] = flow.call(scope, "buffer_of", slot)
        self.grown = External(self.dtype, shape, slot), buffer
        return buffer

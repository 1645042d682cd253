"""The indices of a task's rows, where a product's rows have several axes, as an image's have."""

from castiron.compiler import symbolic
from castiron.compiler.kernel_ir.arithmetic import INDEX
from castiron.compiler.kernel_ir.ir import Value
from castiron.compiler.kernels.contraction import Contraction
from castiron.compiler.kernels.indexing import Index, any_index, unflatten
from castiron.compiler.schedule.schedule import Unit
from castiron.compiler.symbolic import Expr
from castiron.compiler.targets.cpu.accesses import Accesses
from castiron.compiler.targets.cpu.partition import Rows
from castiron.compiler.targets.cpu.task import Task


class RowIndices:
    """To divide by a size that is not fixed takes as long as a shallow product's whole row.

    So if an address needs that, as one in a padded image does, the indices are counted up once and kept in a table.
    """

    def __init__(self, b: Task, unit: Unit, rows: Rows, most_rows: int) -> None:
        product = unit.producer
        assert isinstance(product, Contraction)
        self._b, self._shape, self._first = b, product.rows, rows.first
        self._axes = [axis for axis, size in enumerate(self._shape) if size != 1]
        self._table: Value | None = None
        if any(self._shape[axis].constant is None for axis in self._axes[1:]) and _divides(b, unit, product):
            self._table = b.scratch(INDEX, most_rows * len(self._axes))
            self._fill(self._table, rows.count)

    def _fill(self, table: Value, count: Expr) -> None:
        b, start = self._b, unflatten(self._first, self._shape)
        counters = [b.variable(b.computed(b.integer(start[axis]))) for axis in self._axes]
        with b.loop(count) as row:
            carry = b.constant(1, INDEX)
            for place, counter in reversed(list(enumerate(counters))):
                b.store(table, row * len(counters) + place, current := counter.get())
                wraps = (current + carry).eq(b.integer(self._shape[self._axes[place]]))
                counter.set(b.select(wraps, 0, current + carry))
                carry = b.convert(wraps, INDEX)

    def of(self, row: Expr) -> Index:
        b = self._b
        if self._table is None:
            return unflatten(row, self._shape)
        index = [symbolic.ZERO] * len(self._shape)
        for place, axis in enumerate(self._axes):
            index[axis] = b.index(b.load(self._table, (row - self._first) * len(self._axes) + place), self._shape[axis])
        return tuple(index)


def _divides(b: Task, unit: Unit, product: Contraction) -> bool:
    row, trace = symbolic.symbol("row", extent=symbolic.product(product.rows)), Accesses(b)
    index = (*any_index(product.batch, "b"), *unflatten(row.expr, product.rows))
    product.lhs.load(trace, (*index, *any_index(product.depth, "k")))
    unit.store(trace, (*index, *any_index((product.columns,), "c")), Value(trace, product.dtype))
    return any(symbolic.without_remainders(offset).linear_in(row) is None for _, offset in trace.offsets)

"""Checks a function against the table of operations, and that each value is defined wherever it is used."""

from collections import ChainMap

from castiron.compiler.kernel_ir.ir import Function, Instruction, Value
from castiron.compiler.kernel_ir.operations import OPERATIONS
from castiron.format.dtypes import DType


def verify(function: Function) -> None:
    """A failure is the compiler's own fault, so it is an AssertionError."""

    def require(condition: bool, each: Instruction, what: str) -> None:
        if not condition:
            raise AssertionError(f"in {function.name}, {each.op} {each.operands} -> {each.result} {what}")

    def check(body: list[Instruction], defined: ChainMap[Value, None]) -> ChainMap[Value, None]:
        for each in body:
            require(each.op in OPERATIONS, each, "is no operation")
            op = OPERATIONS[each.op]
            require(_is_well_typed(each), each, f"is not {op.operands} -> {op.result} of the kinds {op.kinds}")
            require(len(each.bodies) == op.bodies, each, f"needs {op.bodies} bodies")
            require(isinstance(each.detail, op.detail or type(None)) or each.detail is None, each, "has a wrong detail")
            require(each.op != "check" or 0 < each.detail <= len(function.faults), each, "names no fault")
            if each.op == "call":
                types = [[value.type for value in values] for values in (each.operands, each.detail.parameters)]
                require(types[0] == types[1], each, f"does not fit {each.detail.name}")
            own = {} if each.result is None else {each.result: None}
            inside = [check(inner, defined.new_child(dict(own))) for inner in each.bodies]
            visible = inside[0] if each.op == "while" else defined
            require(all(v.constant is not None or v in visible for v in each.operands), each, "uses an undefined value")
            if not each.bodies:
                defined.update(own)
        return defined

    check(function.body, ChainMap(dict.fromkeys(function.parameters)))


def _is_well_typed(each: Instruction) -> bool:
    op = OPERATIONS[each.op]
    if op.operands == "*":
        return True
    letters = op.operands.removesuffix("M") if len(each.operands) < len(op.operands) else op.operands
    if len(letters) != len(each.operands) or (each.result is None) != (not op.result):
        return False
    pairs = list(zip(letters + op.result, (*each.operands, each.result), strict=False))
    t = next((value for wanted in "TP" for letter, value in pairs if letter == wanted), None)
    fits = (value is not None and _fits(letter, value, value if t is None else t) for letter, value in pairs)
    return all(fits) and (t is None or t.dtype.kind in op.kinds)


def _fits(letter: str, value: Value, t: Value) -> bool:
    if letter == "W":
        return value.dtype.bits * value.lanes == t.dtype.bits * t.lanes
    dtype = DType.bool if letter in "BbM" else DType.int64 if letter in "Ii" else t.dtype
    lanes = (t.lanes,) if letter in "TBIU" else (1, t.lanes) if letter == "M" else (1,)
    is_right = (value.dtype is dtype or letter == "U") and (value.lanes in lanes or letter == "V")
    return is_right and value.is_pointer == (letter == "P")

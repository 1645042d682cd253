"""The types of values and functions, and the builtins that every runtime provides."""

from typing import Final, NamedTuple

ANY: Final = "any"
INT: Final = "int"  # 64 bits, and the only type in the scalar bank
TENSOR: Final = "tensor"  # row-major, and aligned to its element
VM: Final = "vm"
FUNCTION: Final = "function"
GLOBAL: Final = "global"

CONVENTION_LETTERS: Final = {ANY: "r", INT: "i", TENSOR: "t", VM: "v"}
"""The types that a function's signature can have."""


class Signature(NamedTuple):
    parameters: tuple[str, ...]
    result: str = ANY
    rest: str = ""  # the type of any number of further arguments, if it takes such

    def accepts(self, count: int) -> bool:
        return count >= len(self.parameters) if self.rest else count == len(self.parameters)

    def expand(self, count: int) -> tuple[str, ...]:
        """The type of each of `count` arguments."""
        return (*self.parameters, *[self.rest or ANY] * (count - len(self.parameters)))[:count]

    def count_mismatch(self, count: int) -> str:
        wanted = len(self.parameters)
        return f"takes {'at least ' * bool(self.rest)}{wanted} argument{'s' * (wanted != 1)}, not {count}"

    @property
    def convention(self) -> str:
        rest = f"{CONVENTION_LETTERS[self.rest]}*" if self.rest else ""
        return (
            f"{''.join(CONVENTION_LETTERS[each] for each in self.parameters)}{rest}_{CONVENTION_LETTERS[self.result]}"
        )

    def __str__(self) -> str:
        return f"({', '.join([*self.parameters, *[f'{self.rest}...'] * bool(self.rest)])}) -> {self.result or 'void'}"


UNDECLARED: Final = Signature((), ANY, ANY)
BUILTIN_PREFIX: Final = "vm.builtin."

_FOR_STRINGS_AND_MAPS: Final = {
    "change_case": Signature((ANY, TENSOR, ANY, ANY), TENSOR),
    "concatenate_strings": Signature((ANY, TENSOR, TENSOR), TENSOR),
    "cut_strings": Signature((ANY, TENSOR, TENSOR, ANY, INT), TENSOR),
    "drop_strings": Signature((ANY, TENSOR, TENSOR, TENSOR), TENSOR),
    "encode_strings": Signature((ANY, TENSOR, ANY)),
    "format_numbers": Signature((ANY, TENSOR, ANY), TENSOR),
    "map_numbers": Signature((ANY, INT, ANY), TENSOR),
    "map_strings": Signature((ANY, ANY, INT), TENSOR),
    "number_strings": Signature((ANY, ANY)),
    "parse_strings": Signature((ANY, TENSOR, ANY), TENSOR),
    "pick_strings": Signature((ANY, ANY)),
    "split_strings": Signature((ANY, TENSOR, ANY, INT)),
    "string_table": Signature((TENSOR, TENSOR)),
    "zip_maps": Signature((ANY, TENSOR)),
}

# Saved modules call these by name. Never change or remove one; a new one gets a row in BUILTINS_SINCE.
BUILTINS: Final = {
    BUILTIN_PREFIX + name: signature
    for name, signature in {
        "alloc_storage": Signature((VM, ANY), ANY, ANY),
        "alloc_tensor": Signature((ANY, INT, ANY, ANY), TENSOR),
        "allocate": Signature((VM, ANY), TENSOR, INT),
        "buffer_of": Signature((ANY,), TENSOR),
        "clone": Signature((ANY,)),
        "expect_results": Signature((ANY, INT, ANY)),
        "expect_tensor": Signature((ANY, ANY, INT, ANY), TENSOR),
        "grow": Signature((VM, ANY, INT, INT, INT)),
        "has_value": Signature((ANY,), INT),
        "invoke_closure": Signature((VM, ANY), ANY, ANY),
        "make_closure": Signature((ANY,), ANY, ANY),
        "make_keywords": Signature((), ANY, ANY),
        "make_shape": Signature((), ANY, INT),
        "make_tuple": Signature((), ANY, ANY),
        "none": Signature(()),
        "random_seed": Signature((VM,), INT),
        "random_seed_or": Signature((VM, INT), INT),
        "regrow": Signature((VM, ANY, INT, INT, INT, INT, INT)),
        "reshape": Signature((TENSOR,), TENSOR, INT),
        "room_for": Signature((ANY, INT, INT), INT),
        "sequence_at": Signature((ANY, INT), TENSOR),
        "sequence_concat": Signature((ANY, INT, INT), TENSOR),
        "sequence_erase": Signature((ANY, INT)),
        "sequence_insert": Signature((ANY, TENSOR, INT)),
        "sequence_length": Signature((ANY,), INT),
        "sequence_make": Signature((), ANY, TENSOR),
        "sequence_split": Signature((TENSOR, ANY, INT, INT)),
        "shape_of": Signature((TENSOR,)),
        "size_of": Signature((ANY, INT), INT),
        "stack": Signature((ANY, ANY), TENSOR, INT),
        "tuple_getitem": Signature((ANY, INT)),
        **_FOR_STRINGS_AND_MAPS,
    }.items()
}
BUILTINS_SINCE: Final = {
    BUILTIN_PREFIX + name: 1 for name in ("make_keywords", "regrow", "room_for", *_FOR_STRINGS_AND_MAPS)
}
"""The minor version that brought a builtin, where that is above 0."""

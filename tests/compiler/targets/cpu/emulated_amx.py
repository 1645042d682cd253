"""AMX's instructions as plain LLVM functions, after their pseudocode in Intel's manual, so that any CPU runs them."""

import re

# Palette 1, with eight registers of 16 rows of 64 bytes: all that these functions emulate.
_CONFIGURATION = [1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8


def _function(name, parameters, count, body):
    return f"""
define internal void @emulated.{name}(ptr %tiles{parameters}) {{
start:
  br label %loop
loop:
  %i = phi i64 [0, %start], [%next, %loop]
  %row = udiv i64 %i, 16
  %step = urem i64 %i, 16
  {body}
  %next = add i64 %i, 1
  %again = icmp ult i64 %next, {count}
  br i1 %again, label %loop, label %end
end:
  ret void
}}"""


def _line(name, register, row):
    return f"%{name} = getelementptr [16 x <16 x i32>], ptr %tiles, i8 %{register}, i64 %{row}\n"


def _copy(source, destination):
    return (
        _line("line", "t", "i")
        + f"""%offset = mul i64 %i, %stride
  %memory = getelementptr i8, ptr %base, i64 %offset
  %value = load <16 x i32>, ptr %{source}, align 1
  store <16 x i32> %value, ptr %{destination}, align 1"""
    )


def _dot(terms):
    """`terms` takes %sum0, a word of the left in every lane of %x, and a line of the right in %y, to %sum."""
    lines = _line("sums", "c", "row") + _line("left", "a", "row") + _line("right", "b", "step")
    return f"""{lines}
  %words = load <16 x i32>, ptr %left
  %word = extractelement <16 x i32> %words, i64 %step
  %first = insertelement <16 x i32> poison, i32 %word, i32 0
  %x = shufflevector <16 x i32> %first, <16 x i32> poison, <16 x i32> zeroinitializer
  %y = load <16 x i32>, ptr %right
  {terms}"""


def _halves():
    text = "%sum0 = load <16 x float>, ptr %sums\n"
    for n, unpack in enumerate(["shl <16 x i32> %{}, splat (i32 16)", "and <16 x i32> %{}, splat (i32 -65536)"]):
        for side in "xy":
            text += f"%{side}{n} = {unpack.format(side)}\n%f{side}{n} = bitcast <16 x i32> %{side}{n} to <16 x float>\n"
        text += f"%p{n} = fmul <16 x float> %fx{n}, %fy{n}\n%sum{n + 1} = fadd <16 x float> %sum{n}, %p{n}\n"
    return text + "store <16 x float> %sum2, ptr %sums"


def _bytes():
    text = "%sum0 = load <16 x i32>, ptr %sums\n"
    for n in range(4):
        for side, shift in (("x", "lshr"), ("y", "ashr")):
            text += f"%{side}top{n} = shl <16 x i32> %{side}, splat (i32 {24 - 8 * n})\n"
            text += f"%{side}{n} = {shift} <16 x i32> %{side}top{n}, splat (i32 24)\n"
        text += f"%p{n} = mul <16 x i32> %x{n}, %y{n}\n%sum{n + 1} = add <16 x i32> %sum{n}, %p{n}\n"
    return text + "store <16 x i32> %sum4, ptr %sums"


_FUNCTIONS = "".join(
    (
        _function("tilezero", ", i8 %t", 16, _line("line", "t", "i") + "store <16 x i32> zeroinitializer, ptr %line"),
        _function("tileloadd64", ", i8 %t, ptr %base, i64 %stride", 16, _copy("memory", "line")),
        _function("tilestored64", ", i8 %t, ptr %base, i64 %stride", 16, _copy("line", "memory")),
        _function("tdpbf16ps", ", i8 %c, i8 %a, i8 %b", 256, _dot(_halves())),
        _function("tdpbusd", ", i8 %c, i8 %a, i8 %b", 256, _dot(_bytes())),
        _function("tilerelease", "", 1, ""),
        f"""
define internal void @emulated.ldtilecfg(ptr %tiles, ptr %layout) {{
  %found = load i512, ptr %layout, align 1
  %same = icmp eq i512 %found, {int.from_bytes(bytes(_CONFIGURATION), "little")}
  br i1 %same, label %fine, label %wrong
wrong:
  call void @llvm.trap()
  unreachable
fine:
  ret void
}}
""",
    )
)


def emulated(module):
    """The registers live on the stack, since no tile outlasts the routine that loads it."""
    if "@llvm.x86.t" not in module:
        return module
    module = re.sub(r"^declare void @llvm\.x86\..*$", "", module, flags=re.MULTILINE)
    module = re.sub(r"call void @llvm\.x86\.(\w+)\(", r"call void @emulated.\1(ptr %tiles, ", module)
    module = module.replace("%tiles, )", "%tiles)").replace("start:", "start:\n%tiles = alloca [128 x <16 x i32>]", 1)
    return module + _FUNCTIONS

import numpy as np

from tests.compiler.graph.field_cases import Case
from tests.compiler.graph.running import check_case
from tests.compiler.targets.cpu.small_models import model_of, normal


def projections():
    """Three epilogues: none, a long one that moves the results, and one that writes into a concatenation."""
    rng, runs = np.random.default_rng(0), []
    u, v, w, bias = (normal(rng, *shape) / 12 for shape in ((160, 64), (160, 192), (160, 128), (192,)))
    graph = """g (float[b, n, 160] x) => (float[b, n, 64] q, float[b, 6, n, 32] k, float[b, n, 64] y) {
        q = MatMul(x, u)
        p = MatMul(x, v)  s = Add(p, bias)  t = Tanh(s)  r = Reshape(t, heads)  k = Transpose<perm = [0, 2, 1, 3]>(r)
        a = MatMul(x, w)  c = Relu(a)  j = Concat<axis = 2>(q, c)  y = MatMul(j, last) }"""
    last = normal(rng, 192, 64) / 12
    for size in [(1, 1), (2, 7), (3, 101), (2, 0)]:
        x = normal(rng, *size, 160)
        k = np.tanh(x @ v + bias).reshape(*size, 6, 32).transpose(0, 2, 1, 3)
        runs.append(({"x": x}, [x @ u, k, np.concatenate([x @ u, np.maximum(x @ w, 0)], 2) @ last]))
    return model_of(graph, u=u, v=v, w=w, bias=bias, last=last, heads=np.array([0, 0, 6, 32])), runs


def check_projections(folder, target, device="cpu", precision="highest"):
    case = Case("projections", "", *projections(), rtol=0, atol=1e-5 if precision == "highest" else 2e-3)
    check_case(case, folder, target, device, precision=precision, dump=folder / "dump")
    stages = (folder / "dump" / "stages.txt").read_text().split("\n  stage ")
    assert sum(all(f"MatMul node '{name}'" in stage for name in "qpa") for stage in stages) == 1


def test_each_projection_keeps_its_epilogue(tmp_path, target):
    check_projections(tmp_path, target)


def test_projections_in_integers(tmp_path):
    check_projections(tmp_path, "host", precision="high")

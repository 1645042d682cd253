"""Random tree ensembles, in both forms of their attributes."""

import collections

import numpy as np

from tests.compiler.ops.ml.against import ml, tensor

MODES = [f"BRANCH_{each}" for each in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
THRESHOLDS = [-np.inf, -3e38, -2, -0.1, -1e-45, -0.0, 0, 1e-45, 0.1, 1, 3, 2**24, np.inf]
FEATURES = 7


def rows(count, dtype=np.float32, features=FEATURES):
    """Values at the thresholds, just beside them, and missing."""
    if np.dtype(dtype).kind == "i":
        values = np.array([-3, -2, -1, 0, 1, 2, 3, 4, 2**24, 2**24 + 1, 2**24 + 2], dtype)
    else:
        exact = np.array(THRESHOLDS, dtype)
        values = np.concatenate(
            [exact, exact, np.nextafter(exact, dtype(9)), np.nextafter(exact, dtype(-9)), [np.nan] * 5]
        )
    return np.random.default_rng(count).choice(values, (count, features)).astype(dtype)


def listed(rng, weigh, trees=11, depth=5, modes=MODES, features=range(FEATURES), prefix="target", wide=False):
    """`weigh` gives a leaf of a tree its (target, weight) pairs."""
    lists = collections.defaultdict(list)

    def add(**values):
        for name, value in values.items():
            lists[name].append(value)

    for tree in range(trees):
        pending = [0]
        for number, level in enumerate(pending):  # which grows
            is_leaf = level == depth or rng.random() < 0.15
            add(nodes_treeids=tree, nodes_nodeids=number, nodes_modes="LEAF" if is_leaf else rng.choice(modes))
            add(nodes_featureids=int(rng.choice(features)), nodes_values=float(rng.choice(THRESHOLDS)))
            add(nodes_truenodeids=len(pending), nodes_falsenodeids=len(pending) + 1)
            add(nodes_missing_value_tracks_true=int(rng.integers(2)))
            pending += [] if is_leaf else [level + 1] * 2
            for target, weight in weigh(tree) if is_leaf else ():
                values = {"treeids": tree, "nodeids": number, "ids": int(target), "weights": float(weight)}
                add(**{f"{prefix}_{name}": value for name, value in values.items()})
    for name in ("nodes_values", f"{prefix}_weights") if wide else ():
        lists[f"{name}_as_tensor"] = tensor(lists.pop(name), np.float64)
    return dict(lists)


def regressor(seed, targets=1, form="dense", shape=None, **attributes):
    rng = np.random.default_rng(seed)
    choose = {
        "dense": lambda tree: range(targets),
        "by tree": lambda tree: [tree % targets],
        "sparse": lambda tree: rng.choice(targets, rng.integers(3), replace=False),
    }[form]
    lists = listed(rng, lambda tree: [(each, rng.normal()) for each in choose(tree)], **shape or {})
    return ml("TreeEnsembleRegressor", n_targets=targets, **lists, **attributes)


def indexed(seed, dtype, trees=9, targets=3, members=(-2, 0, 1, 2, 3, 40, 2**24), **attributes):
    """A TreeEnsemble of full trees, with sets of some of the `members`."""
    rng, count = np.random.default_rng(seed), 7 * trees
    modes, place = rng.integers(0, 7, count), np.arange(count) % 7
    is_last = place >= 3
    first_child = np.where(is_last, np.arange(count) // 7 * 8 + 2 * (place - 3), np.arange(count) + place + 1)
    sets = [each for _ in modes[modes == 6] for each in (*rng.choice(members, rng.integers(1, 9)), np.nan)]
    return ml(
        "TreeEnsemble",
        n_targets=targets,
        tree_roots=range(0, count, 7),
        nodes_modes=tensor(modes, np.uint8),
        nodes_featureids=rng.integers(0, FEATURES, count),
        nodes_splits=tensor(rng.choice(THRESHOLDS, count), dtype),
        nodes_missing_value_tracks_true=rng.integers(0, 2, count),
        nodes_truenodeids=first_child,
        nodes_falsenodeids=first_child + 1,
        nodes_trueleafs=is_last.astype(int),
        nodes_falseleafs=is_last.astype(int),
        leaf_targetids=rng.integers(0, targets, 8 * trees),
        leaf_weights=tensor(rng.normal(size=8 * trees), dtype),
        membership_values=tensor(sets, dtype),
        **attributes,
    )

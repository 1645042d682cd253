"""Reads a tree ensemble from either form of its attributes, and refuses one that is malformed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final, NoReturn

import numpy as np

from castiron.compiler import symbolic
from castiron.compiler.graph.node import Node
from castiron.compiler.kernel_ir.operations import Array
from castiron.compiler.ops.ml.attributes import MALFORMED, numbers, require_equal_lengths
from castiron.compiler.symbolic import Expr

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)  # as TreeEnsemble numbers them
_MODES: Final = {
    **{f"BRANCH_{name}": mode for mode, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))},
    "LEAF": LEAF,
}
_MOST_TARGETS: Final = 1 << 20  # so that a small model cannot ask for enormous tables


@dataclass(frozen=True)
class Ensemble:
    """The nodes are numbered with the branches first, and then the leaves. A node may have several parents."""

    roots: Array
    features: Array  # for each branch, as are the next four
    modes: Array
    thresholds: Array
    missing_is_true: Array
    children: Array  # [branches, 2]: where the comparison is true, and where it is false
    sets: Mapping[int, Array]  # of the branches whose mode is MEMBER
    leaves: int
    weight_leaves: Array  # for each weight, counted from the first leaf
    weight_targets: Array
    weights: Array
    targets: int


def levels_of(children: Array) -> list[Array]:
    """The branches in groups, each after all its parents. Those on a cycle, or below one, are left out."""
    count = len(children)
    parents = np.bincount(children[children < count], minlength=count)
    levels, ready = [], np.flatnonzero(parents == 0)
    while ready.size:
        levels.append(ready)
        below = children[ready].ravel()
        below, times = np.unique(below[below < count], return_counts=True)
        parents[below] -= times
        ready = below[parents[below] == 0]
    return levels


def _refuse_any(node: Node, is_wrong: Array, cause: Callable[[int], str]) -> None:
    if is_wrong.any():
        node.fail(cause(int(is_wrong.argmax())), MALFORMED)


def _refuse_cycle(node: Node, children: Array, stuck: Array, name: Callable[[int], str]) -> NoReturn:
    """Every branch that is stuck has a parent that is, so going up from one ends on a cycle."""
    parents = {child: int(parent) for parent in stuck for child in children[parent].tolist()}
    branch, seen = int(stuck[0]), set()
    while branch not in seen:
        seen.add(branch)
        branch = parents[branch]
    node.fail(f"{name(branch)} is on a cycle: it leads back to itself", MALFORMED)


def _check(node: Node, ensemble: Ensemble, width: Expr, name: Callable[[int], str]) -> Ensemble:
    """`name` says how the model knows a branch."""
    features, targets = ensemble.features, ensemble.weight_targets
    is_stuck = np.ones(len(features), bool)
    for level in levels_of(ensemble.children):
        is_stuck[level] = False
    if is_stuck.any():
        _refuse_cycle(node, ensemble.children, np.flatnonzero(is_stuck), name)
    if not ensemble.roots.size or not 0 < ensemble.targets <= _MOST_TARGETS:
        node.fail(f"it has {ensemble.roots.size} trees and {ensemble.targets} targets or classes", MALFORMED)

    def out_of_range(branch: int) -> str:
        return f"{name(branch)} reads feature {features[branch]}, which is out of range for {{}} features"

    _refuse_any(
        node, (features < 0) | (features >= width.high), lambda i: out_of_range(i).format(width.constant or "its")
    )
    if features.size:
        node.require(symbolic.less(int(features.max()), width), out_of_range(int(features.argmax())), width)
    _refuse_any(
        node,
        (targets < 0) | (targets >= ensemble.targets),
        lambda i: f"weight {i} is for target or class {targets[i]}, which is out of range for {ensemble.targets}",
    )
    return ensemble


def _missing_is_true(node: Node, count: int) -> Array:
    flags = numbers(node, "nodes_missing_value_tracks_true", np.int64)
    if flags.size not in (0, count):
        node.fail(f"nodes_missing_value_tracks_true has {flags.size} entries for {count} nodes", MALFORMED)
    return flags != 0 if flags.size else np.zeros(count, bool)


def _finder(trees: Array, ids: Array) -> Callable[[Array, Array], Array]:
    """Gives the position of the first node with a tree's and a node's id, or -1."""
    known_trees, known_ids = np.unique(trees), np.unique(ids)

    def code(tree: Array, identity: Array) -> Array:
        combined: Array = np.searchsorted(known_trees, tree) * len(known_ids) + np.searchsorted(known_ids, identity)
        return combined

    codes, positions = np.unique(code(trees, ids), return_index=True)

    def find(tree: Array, identity: Array) -> Array:
        found = positions[np.searchsorted(codes, code(tree, identity)).clip(max=len(codes) - 1)]
        return np.where((trees[found] == tree) & (ids[found] == identity), found, -1)

    return find


def read_listed(node: Node, prefix: str, targets: int, width: Expr) -> Ensemble:
    """The older form, in which leaves are listed among the nodes. The weights' attributes start with `prefix`."""
    integers = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    lists = {f"nodes_{name}": numbers(node, f"nodes_{name}", np.int64) for name in integers}
    spelled = node.attribute("nodes_modes", [])
    lists["nodes_modes"] = np.array([_MODES.get(each, -1) for each in spelled], np.int8)
    lists["nodes_values"] = numbers(node, "nodes_values", np.float64)
    trees, ids, features, if_true, if_false, modes, thresholds = require_equal_lengths(node, lists)
    if not trees.size:
        node.fail("it has no nodes", MALFORMED)

    def name(position: int) -> str:
        return f"node {ids[position]} of tree {trees[position]}"

    find = _finder(trees, ids)
    _refuse_any(node, modes < 0, lambda i: f"{name(i)} has the unknown mode {spelled[i]!r}")
    _refuse_any(node, find(trees, ids) != np.arange(len(ids)), lambda i: f"{name(i)} is listed twice")
    branches = np.flatnonzero(modes != LEAF)
    wanted = np.stack([if_true[branches], if_false[branches]], 1)
    children = find(trees[branches, None], wanted)
    _refuse_any(node, children < 0, lambda i: f"the child {wanted.flat[i]} of {name(branches[i // 2])} is missing")

    lists = {f"{prefix}_{name}": numbers(node, f"{prefix}_{name}", np.int64) for name in ("treeids", "nodeids", "ids")}
    lists[f"{prefix}_weights"] = numbers(node, f"{prefix}_weights", np.float64)
    weight_trees, weight_ids, weight_targets, weights = require_equal_lengths(node, lists)
    owners = find(weight_trees, weight_ids)
    _refuse_any(
        node, owners < 0, lambda i: f"node {weight_ids[i]} of tree {weight_trees[i]} has a weight, but is missing"
    )
    # Converters rely on what ONNX Runtime ignores: the weights of branches, and for one target all but a leaf's first.
    counted = np.unique(owners, return_index=True)[1] if targets == 1 else np.arange(len(owners))
    counted = counted[modes[owners[counted]] == LEAF]

    # A tree's root is the first of its nodes that has no parent.
    orphans = np.flatnonzero(np.bincount(children.ravel(), minlength=len(ids)) == 0)
    roots = np.sort(orphans[np.unique(trees[orphans], return_index=True)[1]])
    number = np.argsort(np.argsort(modes == LEAF, kind="stable"))
    ensemble = Ensemble(
        roots=number[roots],
        features=features[branches],
        modes=modes[branches],
        thresholds=thresholds[branches],
        missing_is_true=_missing_is_true(node, len(ids))[branches],
        children=number[children],
        sets={},
        leaves=len(ids) - len(branches),
        weight_leaves=number[owners[counted]] - len(branches),
        weight_targets=weight_targets[counted],
        weights=weights[counted],
        targets=targets,
    )
    return _check(node, ensemble, width, lambda branch: name(branches[branch]))


def read_indexed(node: Node, width: Expr) -> Ensemble:
    """TreeEnsemble's form, in which branches and leaves have separate lists."""
    integers = ("featureids", "modes", "truenodeids", "falsenodeids", "trueleafs", "falseleafs")
    lists = {f"nodes_{name}": numbers(node, f"nodes_{name}", np.int64) for name in integers}
    lists["nodes_splits"] = numbers(node, "nodes_splits", np.float64)
    features, modes, if_true, if_false, true_is_leaf, false_is_leaf, thresholds = require_equal_lengths(node, lists)
    lists = {
        "leaf_targetids": numbers(node, "leaf_targetids", np.int64),
        "leaf_weights": numbers(node, "leaf_weights", np.float64),
    }
    targets, weights = require_equal_lengths(node, lists)
    count, roots = len(modes), numbers(node, "tree_roots", np.int64)
    wanted, is_leaf = np.stack([if_true, if_false], 1), np.stack([true_is_leaf, false_is_leaf], 1) != 0
    _refuse_any(node, (modes < 0) | (modes > MEMBER), lambda i: f"node {i} has the unknown mode {modes[i]}")
    _refuse_any(node, (roots < 0) | (roots >= count), lambda i: f"the root {roots[i]} of tree {i} is missing")
    _refuse_any(
        node,
        (wanted < 0) | (wanted >= np.where(is_leaf, len(weights), count)),
        lambda i: f"the child {wanted.flat[i]} of node {i // 2} is missing",
    )
    members, owners = numbers(node, "membership_values", np.float64), np.flatnonzero(modes == MEMBER).tolist()
    sets = [each[~np.isnan(each)] for each in np.split(members, np.flatnonzero(np.isnan(members)) + 1)]
    if not sets[-1].size:  # the last set may end with a NaN too
        sets.pop()
    if len(sets) != len(owners):
        node.fail(f"membership_values has {len(sets)} sets for the {len(owners)} nodes that need one", MALFORMED)
    ensemble = Ensemble(
        roots=roots,
        features=features,
        modes=modes,
        thresholds=thresholds,
        missing_is_true=_missing_is_true(node, count),
        children=wanted + count * is_leaf,
        sets=dict(zip(owners, sets, strict=True)),
        leaves=len(weights),
        weight_leaves=np.arange(len(weights)),
        weight_targets=targets,
        weights=weights,
        targets=node.attribute("n_targets", int(targets.max(initial=0)) + 1),
    )
    return _check(node, ensemble, width, "node {}".format)

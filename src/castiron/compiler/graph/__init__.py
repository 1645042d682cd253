"""The graph as a lowering sees it: its node, its scope, and branches and loops."""

"""Longest-suffix matching in a growing list of tokens."""

import copy
from collections.abc import Iterable


class SuffixAutomaton:
    """Recognises every run of tokens in a text, at amortised constant cost for each token added.

    A state stands for the runs that end at the same set of places (Blumer et al. 1985). Its link
    leads to the state of their longest suffix that also ends somewhere else.
    """

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self._edges: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._longest = [0]
        self._end = [0]
        self._last = 0
        self._repeat = (0, 0)
        self._base: SuffixAutomaton | None = None
        for token in tokens:
            self.append(token)

    def __len__(self) -> int:
        return self._longest[self._last]

    @property
    def repeat(self) -> tuple[int, int]:
        """The length of the longest suffix that occurred before, and where it ended then."""
        return self._repeat

    @property
    def repeat_state(self) -> int:
        """The state of that suffix, from which `follow` can track a continuation of the text."""
        return max(self._link[self._last], 0)

    def fork(self) -> "SuffixAutomaton":
        """Returns a copy that shares edges until it changes them. This one must grow no more."""
        other = copy.copy(self)
        other._edges, other._link, other._end = self._edges[:], self._link[:], self._end[:]
        other._longest, other._base = self._longest[:], self
        return other

    def append(self, token: int) -> None:
        """Adds a token to the end of the text."""
        edges, link, longest = self._edges, self._link, self._longest
        state, length = self._last, len(self) + 1
        self._last = new = self._add_state({}, 0, length, length)
        while state >= 0 and token not in edges[state]:
            self._own_edges(state)[token] = new
            state = link[state]
        if state >= 0:
            old = link[new] = edges[state][token]
            if longest[old] > longest[state] + 1:
                split = self._add_state(
                    edges[old].copy(), link[old], longest[state] + 1, self._end[old]
                )
                while state >= 0 and edges[state].get(token) == old:
                    self._own_edges(state)[token] = split
                    state = link[state]
                link[old] = link[new] = split
        repeated = link[new]
        self._repeat = (longest[repeated], self._end[repeated])
        self._end[repeated] = length  # A recent occurrence predicts better than the first.

    def follow(self, state: int, length: int, token: int) -> tuple[int, int]:
        """Tracks the longest suffix of another text that occurs in this one.

        Args:
            state: From the call for the other text's previous token, or 0 at its start.
            length: Likewise.
            token: The other text's next token.

        Returns:
            The new state and the length of the match.
        """
        while state and token not in self._edges[state]:
            state = self._link[state]
            length = self._longest[state]
        following = self._edges[state].get(token)
        return (0, 0) if following is None else (following, length + 1)

    def end(self, state: int) -> int:
        """Returns the position after one occurrence of a state's runs."""
        return self._end[state]

    def _own_edges(self, state: int) -> dict[int, int]:
        base, edges = self._base, self._edges
        if base is not None and state < len(base._edges) and edges[state] is base._edges[state]:
            edges[state] = edges[state].copy()
        return edges[state]

    def _add_state(self, edges: dict[int, int], link: int, longest: int, end: int) -> int:
        self._edges.append(edges)
        self._link.append(link)
        self._longest.append(longest)
        self._end.append(end)
        return len(self._edges) - 1

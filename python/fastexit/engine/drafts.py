"""When to draft a token from a shallow round, and how many to copy from the context."""

from math import inf

from fastexit.engine.costs import Costs

# Estimates follow about so many of the latest tokens.
_MEMORY = 48
# Drafts must promise this gain. The cost model is rough, and a wrong draft has costs of its own.
_LEAST_GAIN = 1.1
_SHORTEST_MATCH, _LONGEST_MATCH, MOST_COPIES = 2, 8, 15


class Stride:
    """Chooses after how many rounds a token's choice so far becomes a draft, again and again."""

    def __init__(self, rounds: int, runs_every_round: bool) -> None:
        self._rounds, self._runs_every_round = rounds, runs_every_round
        self._depth, self._tokens = float(rounds), 0
        # By the number of rounds run: the chance that the choice is not yet the final one. It
        # starts from a guess, and is tracked at so few depths that a deep loop costs little.
        depths = {d for k in range(17) for d in (1 << k, 3 << k) if d < rounds}
        self._prior = {d: 0.6 * (1 - d / rounds) for d in sorted(depths)}
        self._wrong = dict(self._prior)
        self._weight: dict[int, float] = {}
        self.rounds = rounds
        """Between drafts. All the rounds stands for no drafts."""
        self.passes = self.rows = self.waste = 0.0
        """Expected of each token at this stride; `waste` are the rows that are rolled back."""

    def observe(self, drafts: list[tuple[int, int]], choice: int, depth: int) -> None:
        """Of a final token, which exited after `depth` rounds."""
        self._tokens += 1
        self._depth += (depth - self._depth) / min(self._tokens, _MEMORY)
        last_wrong = max((at for at, draft in drafts if draft != choice), default=0)
        first_right = min((at for at, _ in drafts if at > last_wrong), default=depth)
        deeper = 1.0
        for at, wrong in reversed(self._wrong.items()):
            if not last_wrong < at < first_right:
                self._weight[at] = min(self._weight.get(at, 2) + 1, _MEMORY)
                self._wrong[at] += ((at <= last_wrong) - wrong) / self._weight[at]
            elif at in self._weight:  # Old evidence fades, so that this depth gets another try.
                tokens = 8 if first_right < depth else 1.5 * _MEMORY  # Sooner if a draft was right.
                self._wrong[at] += (min(self._prior[at], deeper + 0.1) - wrong) / tokens
                self._weight[at] = max(self._weight[at] * 0.9, 2)
            else:  # Never tried, so it is taken to be a little worse than the next depth.
                self._wrong[at] += (min(self._prior[at], deeper + 0.1) - wrong) / 3
            deeper = self._wrong[at]

    def _expect(self, stride: int) -> tuple[float, float, float]:
        """A wrong draft costs `stride` passes more, and the rows of all that followed it."""
        passes, waste, start = min(stride, self._depth), 0.0, 1
        for at, end in zip(self._wrong, [*self._wrong, self._rounds][1:], strict=True):
            count = -(-end // stride) - start  # Of the drafts from this depth up to the next.
            if count > 0 and at >= stride:
                passes += self._wrong[at] * stride * count
                waste += self._wrong[at] * stride * count * (start + (count - 1) / 2)
                start += count
        rows = self._rounds if self._runs_every_round else self._depth
        return min(passes, self._depth), rows + waste, waste

    def choose(self, costs: Costs, sequences: int, most_rows: int, must_draft: bool) -> None:
        best = inf
        for stride in (*self._wrong, self._rounds):
            passes, rows, waste = self._expect(stride)
            readouts = max((self._depth + waste) / stride, 1)
            calls = min(passes, sequences * max(passes / stride, 1))
            cost = passes * costs.round(sequences * rows / passes)
            cost += calls * costs.readout(sequences * readouts / calls)
            if stride == self._rounds:
                cost = inf if must_draft and self._wrong else cost / _LEAST_GAIN
            if cost < best and self._rounds <= stride * most_rows:
                best, self.rounds = cost, stride
                self.passes, self.rows, self.waste = passes, rows, waste

    def least_chance_of_a_copy(self, costs: Costs, sequences: int, rows: int) -> float:
        """A right copy saves its sequence's share of some passes. A wrong one wastes a row."""
        passes, rows = min(self.rounds, self._depth), max(rows, sequences)
        now, more = (passes * costs.round(n) + costs.readout(n) for n in (rows, rows + 1))
        saved = max(now - rows * (more - now), 0) / sequences
        # A wrong draft before it takes even a right copy along.
        survival = passes / max(self.passes, passes)
        return _LEAST_GAIN * (more - now) / (saved + more - now) / survival


class Copies:
    """Proposes the tokens that followed the latest earlier match of a sequence's last few.

    Whether a proposal would have been right is known without running it, so each sequence learns
    the chances of its own text at no cost.
    """

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = self._source = 0
        # By the length of the match.
        self._chance = [min(0.1 * length, 0.8) for length in range(_LONGEST_MATCH + 1)]
        self._weight = [2] * (_LONGEST_MATCH + 1)

    def _match(self, ids: list[int], end: int) -> tuple[int, int]:
        """The position that followed a match of the tokens before `end`, and the match's length."""
        found = [self._ends.get(tuple(ids[max(end - n, 0) : end]), 0) for n in (4, _SHORTEST_MATCH)]
        best = 0, 0
        for source in (self._source + end - self._indexed, *found):
            length, most = 0, min(source, _LONGEST_MATCH) if source < end else 0
            while length < most and ids[source - 1 - length] == ids[end - 1 - length]:
                length += 1
            if length > best[1] and length >= _SHORTEST_MATCH:
                best = source, length
        return best

    def observe(self, ids: list[int], prompt: int, final: int) -> None:
        for end in range(self._indexed, final):
            source = 0
            if end >= prompt and (match := self._match(ids, end))[1]:
                source, length = match
                weight = self._weight[length] = min(self._weight[length] + 1, _MEMORY // 4)
                self._chance[length] += ((ids[source] == ids[end]) - self._chance[length]) / weight
            for length in (_SHORTEST_MATCH, 4):
                if end >= length:
                    self._ends[tuple(ids[end - length : end])] = end
            self._indexed, self._source = end + 1, source + 1

    def propose(self, ids: list[int], most: int, least_chance: float) -> list[tuple[int, float]]:
        """Tokens to follow `ids`, each with the chance that it and those before it are right."""
        source, length = self._match(ids, len(ids))
        proposed: list[tuple[int, float]] = []
        chance = 1.0
        for k in range(most if length else 0):
            if (chance := chance * self._chance[min(length + k, _LONGEST_MATCH)]) < least_chance:
                break
            behind = source + k - len(ids)  # A repeat may run on into its own copies.
            proposed.append((ids[source + k] if behind < 0 else proposed[behind][0], chance))
        return proposed

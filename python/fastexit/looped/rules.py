"""The cache rules: what round r of a later token sees of a token that exited before round r."""

from typing import Literal, NamedTuple

from fastexit._core.checks import check_choice

CacheRule = Literal["full", "copy_exit", "skip", "share_first"]


class Rule(NamedTuple):
    name: CacheRule
    runs_every_round: bool = False
    """An exit only selects a readout. The token runs on, for the sake of later tokens."""
    stores_every_round: bool = True
    """Otherwise only the first round's keys and values are stored."""
    carries_over: bool = False
    """A round for which a token stored nothing reads the last that it did store."""

    @property
    def exits_change_others(self) -> bool:
        return self.stores_every_round and not self.runs_every_round


RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (
        Rule("full", runs_every_round=True),
        Rule("copy_exit", carries_over=True),
        Rule("skip"),
        Rule("share_first", stores_every_round=False, carries_over=True),
    )
}


def as_rule(name: str, value: CacheRule) -> Rule:
    check_choice(name, value, tuple(RULES))
    return RULES[value]

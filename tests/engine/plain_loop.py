"""Any model on one sequence with no cache: every token runs every round, under dense masks."""

import fastexit as fx
import torch


class PlainContext:
    def __init__(self, rule, count, now, runs, entries, device):
        self.positions = torch.arange(count, device=device)
        self.round_index = torch.full_like(self.positions, now)
        self._rule, self._runs, self._entries = rule, runs.to(device), entries

    def checkpoint(self, function, *inputs):
        return function(*inputs, self)

    def rand(self, *shape):
        """For a model that multiplies it by zero."""
        return torch.full((len(self.positions), *shape), 0.5, device=self.positions.device)

    def attend(self, layer, query, key, value, *, scale=None, window=None):
        behind = self.positions[:, None] - self.positions
        seen = (behind >= 0) & (behind < (window or len(behind)))
        if self._rule == "skip":
            seen &= self._runs | (behind == 0)
        elif layer in self._entries and self._rule != "full":
            is_new = (self._runs & (self._rule == "copy_exit"))[:, None, None]
            old_key, old_value = self._entries[layer]
            key, value = key.where(is_new, old_key), value.where(is_new, old_value)
        self._entries[layer] = key, value
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), value)


def looped(state):
    return state if isinstance(state, torch.Tensor) else state[0]


def run_plainly(model, ids, rule, policy=None, forced=0):
    """Logits [tokens, rounds, vocabulary] and exits. The first `forced` tokens run every round."""
    count, device, rounds, codas = len(ids), model.device, {}, {}
    index, logits = torch.full((count,), model.rounds - 1), []
    memory = policy and policy.start(count, device)
    first = PlainContext(rule, count, 0, index >= 0, {}, device)
    state = model.run_prelude(torch.as_tensor(ids, device=device), first)
    for now in range(model.rounds):
        runs = (index >= now) | (torch.arange(count) < forced) | (rule == "full")
        previous = looped(state)
        state = model.run_round(state, PlainContext(rule, count, now, runs, rounds, device))
        hidden = model.run_coda(state, PlainContext(rule, count, now, runs, codas, device))
        logits.append(model.lm_head(hidden))
        if policy is not None:
            new, old = logits[-1].log_softmax(1), logits[max(now - 1, 0)].log_softmax(1)
            signals = fx.Signals.of(
                model.exit_signals(state),
                answer=new.argmax(1),
                entropy=-(new.exp() * new).sum(1),
                kl=(old.exp() * (old - new)).sum(1),
                cosine=torch.cosine_similarity(looped(state), previous),
            )
            memory, stop = policy.step(memory, signals, now)
            index = torch.where(stop.cpu(), index.clamp(max=now), index)
    return torch.stack(logits, 1), index


@torch.no_grad()
def decode_plainly(model, prompt, new, rule, policy=None, prefill="policy", choose=None, end=()):
    """The tokens, their rounds and their log-probabilities. `choose(logits, position)` samples."""
    ids, indices, logprobs = list(prompt), [], []
    while len(indices) < new and not (indices and ids[-1] in end):
        logits, index = run_plainly(model, ids, rule, policy, len(prompt) * (prefill == "full"))
        own = logits[-1, index[-1]]
        ids.append(int(own.argmax() if choose is None else choose(own, len(ids) - 1)))
        indices.append(int(index[-1]))
        logprobs.append(float(own.log_softmax(0)[ids[-1]]))
    return ids[len(prompt) :], indices, logprobs

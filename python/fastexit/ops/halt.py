"""The gate ops. Each is the one halting kernel, asked for some of its outputs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastexit._core.checks import (
    as_float,
    as_int,
    as_tensor,
    check_choice,
    result_dtype,
)
from fastexit._core.gates import (
    TAILS,
    Gates,
    Tail,
    check_gate_values,
    check_gates,
    check_rounds_axis,
    parse_gates,
    parse_threshold,
    parse_uniform,
    restore_axis,
    row_shape,
)
from fastexit._core.results import ActResult, HaltResult
from fastexit._core.states import check_like
from fastexit.ops.allocation import empty_gradient, empty_per_round, quickly
from fastexit.ops.launch import Struct, launch
from fastexit.ops.registry import Function, Gradients, define_op
from fastexit.ops.row_layout import as_column, as_matrix
from fastexit.ops.sharding import is_dtensor
from fastexit.reference.halt import outputs_by_name

GATES_SCHEMA = (
    "Tensor gates, bool logits, SymInt min_rounds, SymInt? max_rounds, Tensor? budgets, "
    "bool validate"
)
GATE_FIELDS = len(Gates._fields)

# The kernel's outputs.
_PER_ROUND = ("reach", "mass", "cdf", "act_weights")
_PER_ROW = ("expected_rounds", "act_remainder", "ponder_cost")
_INDICES = ("threshold_index", "sample_index", "act_index")
_NO_OUTPUTS = dict.fromkeys(_PER_ROUND + _PER_ROW + _INDICES)
_GRADS = tuple(f"grad_{name}" for name in _PER_ROUND + _PER_ROW)


class _Request(NamedTuple):
    """What one launch is to write."""

    outputs: tuple[str, ...]
    tail: str = "force"
    threshold: float | None = None
    thresholds: Tensor | None = None
    uniform: Tensor | None = None
    act_eps: float | None = None
    dim: int = -1
    log_mass: bool = False


def gates_struct(gates: Gates, tail: str, dim: int = -1) -> Struct:
    values, logits, min_rounds, max_rounds, budgets, _ = gates
    rounds = values.shape[dim]
    if budgets is not None:
        budgets = budgets.long().expand(row_shape(values, dim)).contiguous()
    return {
        "values": as_matrix(values, dim),
        "rows": values.numel() // rounds,
        "rounds": rounds,
        "logits": logits,
        "tail": tail,
        "min_rounds": min_rounds,
        "max_rounds": rounds if max_rounds is None else min(max_rounds, rounds),
        "budgets": budgets,
    }


@quickly
def _empty_outputs(values: Tensor, names: tuple[str, ...], dim: int) -> list[Tensor]:
    dtype, rows = result_dtype(values.dtype), row_shape(values, dim)
    return [
        empty_per_round(values, dtype, dim)
        if name in _PER_ROUND
        else values.new_empty(rows, dtype=dtype if name in _PER_ROW else torch.int64)
        for name in names
    ]


def _allocate(gates: Gates, request: _Request) -> list[Tensor]:
    names, tail, threshold, thresholds, uniform, act_eps, dim, _ = request
    check_gates(gates, tail, threshold, thresholds, uniform, act_eps, dim)
    return _empty_outputs(gates.values, names, dim)


def _fill(outputs: list[Tensor], gates: Gates, request: _Request) -> None:
    names, tail, threshold, thresholds, uniform, act_eps, dim, log_mass = request
    values = gates.values
    if gates.validate and not values.is_cpu:
        check_gate_values(gates, thresholds, uniform)
    if not values.numel():
        return
    rows = () if thresholds is None and uniform is None else row_shape(values, dim)
    args = {
        **_NO_OUTPUTS,
        "gates": gates_struct(gates, tail, dim),
        "log_mass": log_mass,
        "threshold": threshold,
        "thresholds": as_column(thresholds, rows),
        "draws": as_column(uniform, rows),
        "act_eps": act_eps,
        "rounds_first": names[0] in _PER_ROUND and outputs[0].stride()[dim] > 1,
    }
    args.update(zip(names, outputs, strict=True))
    if launch("halt_forward", args, values):
        check_gate_values(gates, thresholds, uniform)


def _in_torch(gates: Gates, request: _Request) -> list[Tensor]:
    names, tail, shared, thresholds, uniform, act_eps, dim, log_mass = request
    if dim != -1:
        check_rounds_axis(gates.values, dim)
        gates = gates._replace(values=gates.values.movedim(dim, -1))
    threshold = shared if thresholds is None else thresholds
    found = outputs_by_name(names, gates, tail, threshold, uniform, act_eps, log_mass)
    return [restore_axis(found[name], dim if name in _PER_ROUND else -1) for name in names]


def _parse_backward(*args: Any) -> tuple[Gates, _Request, Sequence[Tensor | None]]:
    tail, act_eps, log_mass, *rest = args[GATE_FIELDS:]
    dim = rest.pop() if len(rest) > len(_GRADS) else -1
    request = _Request((), tail, None, None, None, act_eps, dim, log_mass)
    return Gates._make(args[:GATE_FIELDS]), request, rest


def _allocate_gradient(
    gates: Gates, request: _Request, grads: Sequence[Tensor | None]
) -> list[Tensor]:
    values, dim = gates.values, request.dim
    check_gates(gates, request.tail, None, None, None, request.act_eps, dim)
    dtype, whole, rows = result_dtype(values.dtype), values.shape, row_shape(values, dim)
    for position, grad in enumerate(grads):
        if grad is not None:
            check_like(
                "a gradient", grad, whole if position < len(_PER_ROUND) else rows, values, dtype
            )
    return empty_gradient(values, dim)


def _fill_gradient(
    outputs: list[Tensor], gates: Gates, request: _Request, grads: Sequence[Tensor | None]
) -> None:
    values, dim = gates.values, request.dim
    if not values.numel():
        return
    args: Struct = {
        "gates": gates_struct(gates, request.tail, dim),
        "log_mass": request.log_mass,
        "act_eps": request.act_eps,
        "grad_gates": as_matrix(outputs[0], dim),
    }
    for position, (name, grad) in enumerate(zip(_GRADS, grads, strict=True)):
        if grad is None:
            args[name] = None
        else:
            is_matrix = position < len(_PER_ROUND)
            args[name] = as_matrix(grad, dim) if is_matrix else as_column(grad, grad.shape)
    if launch("halt_backward", args, values):
        check_gate_values(gates)


_backward_op = define_op(
    f"halt_backward({GATES_SCHEMA}, str tail, float? act_eps, bool log_mass, "
    f"{', '.join(f'Tensor? {name}' for name in _GRADS)}, int dim=-1) -> Tensor",
    parse=_parse_backward,
    allocate=_allocate_gradient,
    fill=_fill_gradient,
)


def _backward(
    grads: Sequence[Tensor | None], wanted: set[str], gates: Gates, request: _Request
) -> Gradients:
    if "gates" not in wanted:  # No float output depends on `thresholds` or `uniform`.
        return {}
    ordered = map(dict(zip(request.outputs, grads, strict=True)).get, _PER_ROUND + _PER_ROW)
    options = request.tail, request.act_eps, request.log_mass
    return {"gates": _backward_op(*gates, *options, *ordered, request.dim)}


def _define(name: str, rest: str, request: Callable[..., _Request], **rules: Any) -> Function:
    return define_op(
        f"{name}({GATES_SCHEMA}, {rest}",
        parse=lambda *args: (Gates._make(args[:GATE_FIELDS]), request(*args[GATE_FIELDS:])),
        allocate=_allocate,
        fill=_fill,
        reference=_in_torch,
        inner_axes=lambda *_: 1,
        **rules,
    )


_ACT = ("act_weights", "act_index", "act_remainder")


def _halt_request(
    tail: str,
    threshold: float | None,
    thresholds: Tensor | None,
    uniform: Tensor | None,
    act_eps: float | None,
    dim: int = -1,
) -> _Request:
    outputs: tuple[str, ...] = ("reach", "mass", "cdf", "expected_rounds")
    if threshold is not None or thresholds is not None:
        outputs += ("threshold_index",)
    if uniform is not None:
        outputs += ("sample_index",)
    if act_eps is not None:
        outputs += _ACT
    return _Request(outputs, tail, threshold, thresholds, uniform, act_eps, dim)


def _threshold_request(threshold: float | None, thresholds: Tensor | None) -> _Request:
    if threshold is None and thresholds is None:
        raise TypeError("threshold must be a number or a tensor, got None")
    return _Request(("threshold_index",), "force", threshold, thresholds)


halt_op = _define(
    "halt",
    "str tail, float? threshold, Tensor? thresholds, Tensor? uniform, float? act_eps, "
    "int dim=-1) -> Tensor[]",
    _halt_request,
    backward=_backward,
    random=["uniform"],
)
exit_mass_op = _define(
    "exit_mass",
    "str tail, bool log, int dim=-1) -> Tensor",
    lambda tail, log, dim=-1: _Request(("mass",), tail, dim=dim, log_mass=log),
    backward=_backward,
)
act_op = _define(
    "act",
    "float eps, int dim=-1) -> Tensor[]",
    lambda eps, dim=-1: _Request((*_ACT, "ponder_cost"), act_eps=eps, dim=dim),
    backward=_backward,
)
threshold_exit_op = _define(
    "threshold_exit",
    "float? threshold, Tensor? thresholds) -> Tensor",
    _threshold_request,
)
sample_exit_op = _define(
    "sample_exit",
    "Tensor uniform) -> Tensor",
    lambda uniform: _Request(("sample_index",), uniform=uniform),
    random=["uniform"],
)


def _call(op: Function, gates: Gates, dim: int, *options: object) -> Any:
    """The op itself takes `dim`, since a view of each result would cost more than the kernel."""
    if dim == -1:
        return op(*gates, *options)
    values, dim = gates.values, as_int("dim", dim)
    if not is_dtensor(values):
        return op(*gates, *options, dim)
    check_rounds_axis(values, dim)  # The rules for DTensors want the rows first.
    outputs = op(values.movedim(dim, -1), *gates[1:], *options)
    if isinstance(outputs, Tensor):
        return outputs.movedim(-1, dim)
    return [x.movedim(-1, dim) if x.dim() == values.dim() else x for x in outputs]


def halt(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    threshold: float | Tensor | None = None,
    uniform: Tensor | None = None,
    act_eps: float | None = None,
    tail: Tail = "force",
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> HaltResult:
    """The exit distribution of gates, and any of three exits from it, in one pass.

    With a[t] the chance of stopping at round t once there: reach[t] = prod(1 - a[:t]),
    mass = a * reach, cdf = cumsum(mass) and expected_rounds = sum(reach).

    Results are float32, or float64 for float64, and gradients have their input's dtype. A true
    derivative that is infinite, as that of log(mass) at a mass of 0, is given as 0. An ignored
    gate may be NaN. The gates are copied only if their rows are not evenly spaced.

    Args:
        probs: The gates as probabilities, [..., rounds].
        logits: The gates before their sigmoid. Give this or `probs`.
        threshold: Adds `threshold_index`, as `threshold_exit` gives it.
        uniform: Adds `sample_index`, as `sample_exit` gives it for these random numbers.
        act_eps: Adds `act_weights`, `act_index` and `act_remainder`, as `act` gives them.
        tail: What `mass` and `cdf` do with the mass that is left at the last round. "force" exits
            it there and ignores that gate, "renormalize" rescales the rest, and "drop" leaves it
            out. Everything else is always forced, as is a row with no mass to rescale.
        min_rounds: Gates before this round are ignored. It may not exceed the number of rounds.
        max_rounds: Makes this round the last, even before `min_rounds`. An int, or an integer
            tensor with one budget a row. A budget past the last round changes nothing.
        dim: The rounds axis. The results keep it there.
        validate: On CUDA, waits for the device so that a value out of range raises, as it always
            does on the CPU. Otherwise such a value acts as NaN.

    >>> h = halt(probs=torch.tensor([0.2, 0.5, 0.75, 1.0]), threshold=0.8)
    >>> print(h)
    round   reach    stop    exit  so far
        1  1.0000  0.2000  0.2000  0.2000
        2  0.8000  0.5000  0.4000  0.6000
        3  0.4000  0.7500  0.3000  0.9000
        4  0.1000  1.0000  0.1000  1.0000
    >>> h.expected_rounds, h.threshold_index
    (tensor(2.3000), tensor(2))
    """
    gates = parse_gates(probs, logits, -1, min_rounds, max_rounds, validate)
    check_choice("tail", tail, TAILS)
    shared, thresholds = (None, None) if threshold is None else parse_threshold(threshold)
    uniform = None if uniform is None else as_tensor("uniform", uniform)
    act_eps = None if act_eps is None else as_float("act_eps", act_eps)
    outputs = _call(halt_op, gates, dim, tail, shared, thresholds, uniform, act_eps)
    if threshold is None:
        outputs = [*outputs[:4], None, *outputs[4:]]
    if uniform is None:
        outputs = [*outputs[:5], None, *outputs[5:]]
    return HaltResult(*outputs)


def exit_mass(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    log: bool = False,
    tail: Tail = "force",
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    """The chance of exiting at each round, a[t] * prod(1 - a[:t]), shaped as the gates.

    With `log`, its logarithm, which is computed in log space and so does not underflow. The other
    arguments are those of `halt`.

    >>> exit_mass(logits=torch.zeros(4))
    tensor([0.5000, 0.2500, 0.1250, 0.1250])
    >>> exit_mass(logits=torch.tensor([200.0, 0.0]), log=True)
    tensor([   0., -200.])
    """
    gates = parse_gates(probs, logits, -1, min_rounds, max_rounds, validate)
    check_choice("tail", tail, TAILS)
    mass: Tensor = _call(exit_mass_op, gates, dim, tail, bool(log))
    return mass


def threshold_exit(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    threshold: float | Tensor,
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    """The index of the first round whose cumulative exit mass is at least `threshold`.

    `threshold` is in (0, 1]: a number, or a tensor with one a row. At 1, only a probability of
    exactly 1 or a logit of +inf ends a row early. The other arguments are those of `halt`.

    The test is on the surviving mass, which keeps its precision near 1. A tie in decimal counts as
    reached: with `probs`, round n passes if it has mass and its survival is at most
    1 - threshold + n * machine epsilon. ACT's sum has the same slack. In float32 that can move an
    exit by a few rounds among hundreds, at thresholds above 0.999. Logits have no slack.

    >>> gates = torch.tensor([0.2, 0.5, 0.75, 1.0])
    >>> [threshold_exit(probs=gates, threshold=t).item() for t in (0.2, 0.6, 0.8, 0.95)]
    [0, 1, 2, 3]
    """
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    index: Tensor = threshold_exit_op(*gates, *parse_threshold(threshold))
    return index


def sample_exit(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    generator: torch.Generator | None = None,
    uniform: Tensor | None = None,
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> Tensor:
    """Samples an index from the exit distribution: the first round whose cdf exceeds `uniform`.

    `uniform` has one random number in [0, 1) a row. By default they come from `generator`, or from
    torch's default one. The other arguments are those of `halt`.

    A round with no mass is never sampled. When all ranks have one seed, DTensors get the same
    samples as a single process. Ranks that hold copies of a row agree whatever their seeds.

    >>> gates = torch.tensor([0.2, 0.5, 0.75, 1.0]).expand(3, 4)
    >>> sample_exit(probs=gates, uniform=torch.tensor([0.1, 0.5, 0.95]))
    tensor([0, 1, 3])
    """
    gates = parse_gates(probs, logits, dim, min_rounds, max_rounds, validate)
    index: Tensor = sample_exit_op(*gates, parse_uniform(gates, generator, uniform))
    return index


def act(
    *,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    eps: float = 0.01,
    min_rounds: int = 1,
    max_rounds: int | Tensor | None = None,
    dim: int = -1,
    validate: bool = False,
) -> ActResult:
    """Adaptive Computation Time: stop at the first round N where sum(a[:N]) >= 1 - eps.

    Rounds before N weigh their stop chance, and round N the remainder, so the weights sum to 1.
    The ponder cost is N plus the remainder. The other arguments are those of `halt`.

    >>> result = act(probs=torch.tensor([0.2, 0.5, 0.75, 1.0]))
    >>> result.weights, result.index, result.ponder_cost
    (tensor([0.2000, 0.5000, 0.3000, 0.0000]), tensor(2), tensor(3.3000))
    """
    gates = parse_gates(probs, logits, -1, min_rounds, max_rounds, validate)
    return ActResult(*_call(act_op, gates, dim, as_float("eps", eps)))

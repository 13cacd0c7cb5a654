"""The gate ops in `torch.ops.fastexit`. They take gates with the rounds axis last."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fastexit._core.gates import Gates
from fastexit.ops import gate_kernels as kernels
from fastexit.ops.gate_kernels import Request
from fastexit.ops.registry import Implementation, define_op
from fastexit.reference import exit_rules
from fastexit.reference.halting import checked_distribution

GATES_SCHEMA = (
    "Tensor gates, bool logits, SymInt min_rounds, SymInt? max_rounds, Tensor? budgets, "
    "bool validate"
)
GATE_FIELDS = len(Gates._fields)


def _run_backward(*args: Any) -> Tensor:
    tail, act_eps, log_mass, *grads = args[GATE_FIELDS:]
    return kernels.run_backward(Gates(*args[:GATE_FIELDS]), tail, act_eps, log_mass, grads)


def _fake_backward(*args: Any) -> Tensor:
    tail, act_eps, _, *grads = args[GATE_FIELDS:]
    return kernels.allocate_gradient(Gates(*args[:GATE_FIELDS]), tail, act_eps, grads)


halt_backward = define_op(
    f"halt_backward({GATES_SCHEMA}, str tail, float? act_eps, bool log_mass, Tensor? grad_reach, "
    "Tensor? grad_mass, Tensor? grad_cdf, Tensor? grad_act_weights, Tensor? grad_expected_rounds, "
    "Tensor? grad_act_remainder, Tensor? grad_ponder_cost) -> Tensor",
    native=_run_backward,
    fake=_fake_backward,
)


def _run_reference(gates: Gates, request: Request) -> list[Tensor]:
    wanted, tail, shared, thresholds, uniform, act_eps, log_mass = request
    threshold = shared if thresholds is None else thresholds
    exits = checked_distribution(gates, tail, threshold, uniform, act_eps)
    found = {}
    if kernels.MASS in wanted:
        found[kernels.MASS] = exits.log_mass(tail) if log_mass else exits.mass(tail)
    if kernels.REACH in wanted:
        reach = found[kernels.REACH] = exits.reach()
        found[kernels.CDF] = exits.cdf(tail)
        found[kernels.EXPECTED_ROUNDS] = reach.sum(-1)
    if threshold is not None:
        found[kernels.THRESHOLD_INDEX] = exit_rules.threshold_index(exits, threshold)
    if uniform is not None:
        found[kernels.SAMPLE_INDEX] = exit_rules.sample_index(exits, uniform)
    if act_eps is not None:
        weights, index, remainder = exit_rules.act_outputs(exits, act_eps)
        found[kernels.ACT_WEIGHTS], found[kernels.ACT_INDEX] = weights, index
        found[kernels.ACT_REMAINDER], found[kernels.PONDER_COST] = remainder, index + 1 + remainder
    return [found[output] for output in wanted]


def _define(
    name: str, options: str, returns: str, make_request: Callable[..., Request], has_gradient: bool
) -> Implementation:
    """Each op is the one kernel, asked for the outputs that `make_request(*options)` names."""

    def serve(run: Callable[[Gates, Request], list[Tensor]]) -> Implementation:
        def implementation(*args: Any) -> Any:
            outputs = run(Gates._make(args[:GATE_FIELDS]), make_request(*args[GATE_FIELDS:]))
            return outputs[0] if returns == "Tensor" else outputs

        return implementation

    def backward(grads: Sequence[Tensor | None], wanted: Sequence[bool], *args: Any) -> Any:
        if not wanted[0]:  # Only a threshold or a draw wants one, and they move no float output.
            return ()
        request = make_request(*args[GATE_FIELDS:])
        given = dict(zip(request.outputs, grads, strict=True))
        ordered = [given.get(output) for output in kernels.PER_ROUND + kernels.PER_ROW]
        options = request.tail, request.act_eps, request.log_mass
        return (halt_backward(*args[:GATE_FIELDS], *options, *ordered),)

    return define_op(
        f"{name}({GATES_SCHEMA}, {options}) -> {returns}",
        native=serve(kernels.run_forward),
        fake=serve(kernels.allocate),
        reference=serve(_run_reference),
        backward=backward if has_gradient else None,
        inner_axes=lambda *_: 1,
    )


_DISTRIBUTION = (kernels.REACH, kernels.MASS, kernels.CDF, kernels.EXPECTED_ROUNDS)
_ACT = (kernels.ACT_WEIGHTS, kernels.ACT_INDEX, kernels.ACT_REMAINDER)


def _halt_request(
    tail: str,
    threshold: float | None,
    thresholds: Tensor | None,
    uniform: Tensor | None,
    act_eps: float | None,
) -> Request:
    outputs: tuple[int, ...] = _DISTRIBUTION
    if threshold is not None or thresholds is not None:
        outputs += (kernels.THRESHOLD_INDEX,)
    if uniform is not None:
        outputs += (kernels.SAMPLE_INDEX,)
    if act_eps is not None:
        outputs += _ACT
    return Request(outputs, tail, threshold, thresholds, uniform, act_eps)


def _threshold_request(threshold: float | None, thresholds: Tensor | None) -> Request:
    if threshold is None and thresholds is None:
        raise TypeError("threshold must be a number or a tensor, got None")
    return Request((kernels.THRESHOLD_INDEX,), "force", threshold, thresholds)


halt = _define(
    "halt",
    "str tail, float? threshold, Tensor? thresholds, Tensor? uniform, float? act_eps",
    "Tensor[]",
    _halt_request,
    has_gradient=True,
)
exit_mass = _define(
    "exit_mass",
    "str tail, bool log",
    "Tensor",
    lambda tail, log: Request((kernels.MASS,), tail, log_mass=log),
    has_gradient=True,
)
threshold_exit = _define(
    "threshold_exit",
    "float? threshold, Tensor? thresholds",
    "Tensor",
    _threshold_request,
    has_gradient=False,
)
sample_exit = _define(
    "sample_exit",
    "Tensor uniform",
    "Tensor",
    lambda uniform: Request((kernels.SAMPLE_INDEX,), uniform=uniform),
    has_gradient=False,
)
act = _define(
    "act",
    "float eps",
    "Tensor[]",
    lambda eps: Request((*_ACT, kernels.PONDER_COST), act_eps=eps),
    has_gradient=True,
)

"""A model's weights under the names of a checkpoint, whatever wraps, ties or shards them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from inspect import unwrap
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from fastexit._core.checks import check_dtype
from fastexit.ops.sharding import is_dtensor

READOUT = "lm_head.weight"
# What DDP, torch.compile, checkpoint wrappers and FSDP add to the keys of a state dict.
_WRAPPER = re.compile(r"^module\.|\b_(orig_mod|[a-z]+_wrapped_module)\.")
_LEAVES = (nn.Linear, nn.Embedding, nn.RMSNorm)


def some(names: Collection[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more


def unwrapped(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    plain: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if plain.setdefault(_WRAPPER.sub("", name), weight) is not weight:
            raise ValueError(f"{name} is there twice, with and without the name of a wrapper")
    return plain


def _are_same(one: Tensor, other: Tensor) -> bool:
    """A run that has diverged holds NaN, which equals nothing."""
    return one is other or one.equal(other) or one.nan_to_num().equal(other.nan_to_num())


def fill_in_tied(weights: dict[str, Tensor], embedding: str) -> None:
    """A tied weight may be stored under either of its names, or both."""
    shared = weights.get(embedding, weights.get(READOUT))
    if shared is not None:
        weights[embedding] = shared
        if not _are_same(weights.setdefault(READOUT, shared), shared):
            raise ValueError(
                f"the config ties {READOUT} to the embedding, but they differ. To keep both, set "
                "its tie_word_embeddings (or tie_embeddings) to false"
            )


def check_plain(weights: Mapping[str, object]) -> None:
    for name, weight in weights.items():
        if not is_dtensor(weight) and type(weight) not in (Tensor, nn.Parameter):
            raise TypeError(
                f"cannot save {name}: a checkpoint holds plain tensors, and it is a "
                f"{type(weight).__name__}. Save the model before quantizing it"
            )


def check_weights(
    weights: Mapping[str, Tensor], expected: Mapping[str, Tensor], owner: str
) -> None:
    problems = [
        f"{problem}: {some(names)}"
        for problem, names in (
            ("lacks weights", expected.keys() - weights.keys()),
            ("has weights that its config has no place for", weights.keys() - expected.keys()),
        )
        if names
    ]
    if problems:
        raise ValueError(f"the {owner} {'; and it '.join(problems)}")
    for name, weight in weights.items():
        check_dtype(name, weight)
        if weight.is_meta:
            raise ValueError(f"{name} has no values: it is offloaded, or on the meta device")
        if weight.shape != expected[name].shape:
            raise ValueError(
                f"{name} must have shape {list(expected[name].shape)} by the {owner}'s config, "
                f"got {list(weight.shape)}"
            )


def _is_other_forward(module: nn.Module, forward: object) -> bool:
    """Whether an instance's `forward` is other than its class's, which may be compiled."""
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    return forward is not None and forward != MethodType(type(module).forward, module)


def check_modules(model: nn.Module, blank: nn.Module) -> None:
    """Catches what matching weights do not show, such as a swapped module or another epsilon."""
    for name, expected in blank.named_modules():
        kind = next((leaf for leaf in _LEAVES if isinstance(expected, leaf)), type(expected))
        found = model.get_submodule(name)
        inside: Any = next((one for one in found.modules() if isinstance(one, kind)), None)
        own = {} if inside is None else vars(inside)
        # accelerate's hooks wrap the forward, and keep the one that they found.
        forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
        if name and _is_other_forward(inside, forward):
            raise ValueError(f"the forward of {name} has been replaced, and would be lost")
        # transformers decorates the forward of each subclass of its layers, such as FSDP's.
        usual = unwrap(kind.forward), unwrap(type(expected).forward)
        if (
            inside is None
            or kind.extra_repr(inside) != kind.extra_repr(expected)
            or (name and unwrap(type(inside).forward) not in usual)
        ):
            raise ValueError(
                f"the model's config cannot describe {name}: it would load as "
                f"{kind.__name__}({kind.extra_repr(expected)}), "
                f"and is {type(found).__name__}({found.extra_repr()})"
            )


def widest_dtype(weights: Iterable[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (weight.dtype for weight in weights))


def gathered(weights: Mapping[str, Tensor], keeps: bool) -> dict[str, Tensor]:
    """The weights unsharded, each in its own memory, in one dtype that rounds none of them.

    Every rank takes part. With `keeps` false, it holds only one weight at a time.
    """
    dtype = widest_dtype(weights.values())
    whole, addresses = {}, set()
    for name, weight in weights.items():
        if is_dtensor(weight):
            weight = weight.full_tensor().cpu()  # type: ignore[attr-defined]
        if keeps:
            is_shared = weight.untyped_storage().data_ptr() in addresses
            whole[name] = weight.to(dtype, copy=is_shared)
            addresses.add(whole[name].untyped_storage().data_ptr())
    return whole


def _mesh(weights: Mapping[str, Tensor]) -> Any:
    meshes = [x.device_mesh for x in weights.values() if hasattr(x, "device_mesh")]
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


@contextmanager
def one_writer(weights: Mapping[str, Tensor]) -> Iterator[bool]:
    """Whether this rank writes. Those that share the weights wait for it, and fail if it does."""
    if (mesh := _mesh(weights)) is None:
        yield True
        return
    failed = torch.ones((), device=mesh.device_type)
    try:
        yield not any(mesh.get_coordinate())
        failed.zero_()
    finally:
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(failed, group=group)
    if failed:
        raise OSError("the checkpoint was not written: see the error of the first rank")

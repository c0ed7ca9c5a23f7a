"""A device that holds real numbers and, as a GPU does, refuses to mix them with the CPU's.

Its tensors are CPU tensors that name another device. Torch registers a device for good, so only a
process of its own may import this.
"""

import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("pretend", _Backend())
torch._C._set_only_lift_cpu_tensors(True)  # So that torch.tensor copies to the device openly.
torch.__future__.set_overwrite_module_params_on_conversion(True)
DEVICE = torch.device("pretend", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype, device=DEVICE)

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update(vars(self))
        return memo.setdefault(id(self), copied)


def _on_cpu(tensor):
    with no_dispatch():
        place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(*place)


def _on_device(tensor):
    return torch.Tensor._make_subclass(OnDevice, tensor, dispatch_device=True)


def _check(func, args, tensors):
    """CUDA allows copies, single numbers from the CPU, and the CPU's indices into its tensors."""
    if func.overloadpacket in _INDEXING and isinstance(args[0], OnDevice):
        tensors = [each for each in tensors if not any(each is index for index in args[1])]
    strays = [each for each in tensors if not isinstance(each, OnDevice) and each.ndim]
    if func._schema.is_mutable and not isinstance(tree_leaves(args)[0], OnDevice):
        strays.append(args[0])
    if strays and func is not aten.copy_.default:
        raise RuntimeError(f"{func} mixes tensors of the device with tensors of the CPU")


def _run(func, args, kwargs):
    if func is torch.ops.prim.device.default:
        return DEVICE if isinstance(args[0], OnDevice) else torch.device("cpu")
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if is_on_device := any(isinstance(each, OnDevice) for each in tensors):
        _check(func, args, tensors)
    if (asked := kwargs.get("device")) is not None:
        is_on_device = asked.type == DEVICE.type
        kwargs = kwargs | {"device": torch.device("cpu") if is_on_device else asked}
    output = func(
        *tree_map_only(OnDevice, _on_cpu, args), **tree_map_only(OnDevice, _on_cpu, kwargs)
    )
    if func._schema.is_mutable and isinstance(output, torch.Tensor):
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, _on_device, output) if is_on_device else output


class Pretending(TorchDispatchMode):
    """Inside it, tensors can be made on the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

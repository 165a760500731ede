"""A stand-in for a GPU: tensors on "cuda:0" have shapes but no data, and those on the CPU stay real.

Autocast, autograd and the check that no operator mixes devices are torch's own. Streams, NCCL and the kernels
are not covered. `FakeGPU` changes torch for the rest of the process, so use it in a subprocess only.
"""

import ctypes
import weakref
from pathlib import Path

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cafm.derivatives import attention

CUDA = torch.device("cuda:0")
aten = torch.ops.aten


class FakeGPU(TorchDispatchMode):
    """Sends every operator that touches the GPU to fake tensors, and counts the bytes that they hold."""

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.storages, self.held, self.peak = set(), 0, 0
        _answer_for_the_driver()
        self.kept = _choose_attention_kernels()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        target = torch.device(kwargs.get("device") or "meta")
        if target.type != "cuda" and not any(isinstance(x, FakeTensor) for x in tree_leaves((args, kwargs))):
            return operator(*args, **kwargs)
        if get_proxy_mode():  # tracing computes nothing
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            return _made_up(args[0]).item()
        if operator is aten._to_copy.default and target.type == "cpu":
            return _made_up(args[0]).to(kwargs.get("dtype"))
        if operator is torch.ops.cafm.attention_second.default:  # its tiles take memory too
            tensors, bias, scale, _ = args
            with self:
                return attention.second_derivative(tensors, bias, scale)
        with self.fake:
            if operator in (aten.index.Tensor, aten.index_put_.default):
                args = (args[0], [_as_numbers(index) for index in args[1]], *args[2:])
            results = operator(*args, **kwargs)
        for result in tree_leaves(results):
            if isinstance(result, FakeTensor) and result.fake_device.type == "cuda":
                self._count(result.untyped_storage())
        return results

    def _count(self, storage):
        if storage._cdata not in self.storages:
            self.storages.add(storage._cdata)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, storage._cdata, storage.nbytes())

    def _release(self, key, size):
        self.storages.remove(key)
        self.held -= size


def _made_up(tensor):
    """What the host reads from the GPU: every condition holds, every count is 0 and every number is 1."""
    value = 1 if tensor.dtype == torch.bool or tensor.is_floating_point() else 0
    return torch.full(tensor.shape, value, dtype=tensor.dtype)


def _as_numbers(index):
    """A mask's result has no shape without its values, so it selects everything."""
    if index is None or index.dtype != torch.bool:
        return index
    return torch.arange(len(index), device=index.device)


def _answer_for_the_driver():
    """Replace the few calls that would ask CUDA's driver."""
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then copies through the dispatcher
    torch.cuda._lazy_init = lambda: None
    torch.cuda.manual_seed = lambda seed: None
    torch.cuda.get_rng_state = torch.cuda.set_rng_state = lambda *_: None
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.utils.checkpoint.get_device_states = lambda *_: ([], [])

    # Module.to() cannot change a parameter into a fake one in place, nor swap a fake one with itself.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.utils.swap_tensors = lambda old, new: None

    # Autograd calls the C++ method CUDAHooks::hasPrimaryContext, which raises without a driver. The hooks get a
    # copy of their table of virtual methods, in which `isBuilt` answers for it (ATen's AcceleratorHooksInterface.h).
    header, is_built, has_primary_context = 2, 2, 4
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    get_hooks = library["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.c_void_p
    pointer, word = ctypes.c_size_t.from_address(get_hooks()), ctypes.sizeof(ctypes.c_size_t)
    Table = ctypes.c_size_t * 100
    table = Table(*Table.from_address(pointer.value - header * word))
    table[header + has_primary_context] = table[header + is_built]
    pointer.value = ctypes.addressof(table) + header * word
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # torch still uses it after Python has shut down


def _choose_attention_kernels():
    """Torch picks a kernel by the card's properties. Pick the memory-efficient one, which every card has."""

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
        assert query.dtype == key.dtype == value.dtype
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
        if not torch.backends.cuda.mem_efficient_sdp_enabled():
            return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, scale=scale)[0]
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, scale=scale)[0]

    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", attend, "AutogradCUDA")
    return library

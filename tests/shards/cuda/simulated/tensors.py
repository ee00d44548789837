"""Host tensors that behave as if on a GPU: torch's operations on them are queued, not run."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.shards.cuda.simulated.machine import OPERATION_SECONDS, Job, Upload, unobserved

aten = torch.ops.aten
_UNFILLED = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided)
_INDEXING = (aten.index, aten.index_put, aten.index_put_)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


class Devices(TorchFunctionMode):
    """Answers `device=` and `.device`, and catches the methods that bypass the dispatcher."""

    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        machine, kwargs = self.machine, kwargs or {}
        if kwargs.get("pin_memory"):
            return machine.allocate(None, args[0], kwargs["dtype"])
        gpu = machine.gpu_of(args[0]) if args and isinstance(args[0], Tensor) else None
        if gpu is not None:
            if function == Tensor.device.__get__:
                return torch.device("cuda", gpu)
            if function is Tensor.numpy:
                raise TypeError("can't convert cuda device type tensor to numpy")
            if function in (Tensor.tolist, Tensor.cpu):
                machine.block_until(machine.current(gpu).mark())
                with unobserved():
                    return function(args[0].clone())
        elif function is Tensor.to and _is_gpu(args[-1]):
            return self._upload(args[0], args[-1].index)
        if not _is_gpu(device := kwargs.get("device")):
            return function(*args, **kwargs)
        if function in (torch.tensor, torch.as_tensor):
            return self._upload(function(*args, **kwargs | {"device": "cpu"}), device.index)
        machine.local.wanted = device.index
        try:
            return function(*args, **kwargs | {"device": "cpu"})
        finally:
            machine.local.wanted = None

    def _upload(self, tensor, gpu):
        return self.machine.allocate(gpu, tensor.shape, tensor.dtype).copy_(tensor)


def _is_gpu(device):
    return isinstance(device, torch.device) and device.type == "cuda"


class Operations(TorchDispatchMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        with unobserved():
            return self._dispatch(function, args, kwargs or {})

    def _dispatch(self, function, args, kwargs):
        machine, tensors = self.machine, tensors_in((args, kwargs))
        gpu = getattr(machine.local, "wanted", None)
        if function.is_view or (gpu is None and all(machine.gpu_of(t) is None for t in tensors)):
            return function(*args, **kwargs)
        if function is aten.copy_.default:
            return self._copy(*args, **kwargs)
        stream = machine.current(machine.common_gpu(tensors) if gpu is None else gpu)
        held, held_kwargs = tree_map(machine.alias, (args, kwargs))

        def run():
            return function(*held, **held_kwargs)

        if _reads_values(function, args):
            machine.block_until(stream.mark())
            found = run()
            return tree_map_only(Tensor, lambda t: self._like(t, stream).copy_(t), found)
        if function._schema.is_mutable:
            stream.enqueue(Job(run, OPERATION_SECONDS))
            return kwargs.get("out", args[0])

        # The inputs are not there yet, so the results' shapes come from a run on zeros.
        blank, blank_kwargs = tree_map_only(Tensor, self._blank, (args, kwargs))
        shapes = function(*blank, **blank_kwargs)
        results = tree_map_only(Tensor, lambda t: self._like(t, stream), shapes)
        outs = [machine.alias(tensor) for tensor in tensors_in(results)]

        def fill():
            for out, result in zip(outs, tensors_in(run()), strict=True):
                out.copy_(result)

        if function.overloadpacket not in _UNFILLED:
            stream.enqueue(Job(fill, OPERATION_SECONDS))
        return results

    def _blank(self, tensor):
        return tensor if self.machine.gpu_of(tensor) is None else torch.zeros_like(tensor)

    def _like(self, tensor, stream):
        return self.machine.allocate(stream.gpu, tensor.shape, tensor.dtype, tensor.stride())

    def _copy(self, target, source, non_blocking=False):
        machine = self.machine
        to, origin = machine.gpu_of(target), machine.gpu_of(source)
        into, out_of = machine.alias(target), machine.alias(source)
        job = Job(lambda: into.copy_(out_of), OPERATION_SECONDS)
        stream = machine.current(to if origin is None else origin)
        if None in (to, origin):
            on_link = 0 if to is None else source.nbytes / machine.gpus[to].link
            stream.enqueue(job._replace(seconds=job.seconds + on_link))
            if to is None:
                machine.downloads.append(source.nbytes)
            else:
                upload = Upload(source.data_ptr(), source.nbytes, stream, stream.clock)
                machine.uploads.append(upload)
            is_pinned = machine.is_pinned(source if origin is None else target)
            if source.dim() and not (non_blocking and is_pinned):
                machine.block_until(stream.mark())
        elif to == origin:
            stream.enqueue(job)
        else:  # on the source's stream, with a barrier each way against the target's
            machine.counts["peer copies"] += 1
            stream.wait(machine.current(to).mark())
            stream.enqueue(job._replace(run=into.zero_) if machine.peers == "drop" else job)
            machine.current(to).wait(stream.mark())
        return target


def _reads_values(function, args):
    if function.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return bool(_READS_VALUES.intersection(function.tags))

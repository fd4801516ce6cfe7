"""`Copier`, `Layout`, `register` and the moves of `pinned.torch`, with the frameworks' own arrays on a GPU."""

import collections
import copy
import os
import sys
import tempfile
from typing import Any

import numpy
import pinned
import pinned.torch
import torch
from harness import MiB, code_in, eventually, held_up, raises, run


def filled(value: int, **options: Any) -> Any:
    return torch.full((4 * MiB,), value, dtype=torch.uint8, **options)


def test_a_copy_follows_the_current_stream_of_its_framework() -> None:
    import cupy

    copier, host = pinned.Copier(), pinned.zeros(MiB, "u1")
    torch_stream, cupy_stream = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    for current, handle, device in (
        (torch.cuda.stream(torch_stream), torch_stream.cuda_stream, torch.ones(MiB, dtype=torch.uint8, device="cuda")),
        (cupy_stream, cupy_stream.ptr, cupy.ones(MiB, "u1")),
    ):
        layout = pinned.Layout([host.reshape(1, -1)], [device.reshape(1, -1)])
        for download, arguments in (copier.download, (host, device)), (layout.download, ([0], [0])):
            host[:] = 0
            torch.cuda.synchronize()
            with current, held_up(handle):
                download(*arguments)
                torch.cuda.default_stream().synchronize()
                assert not host.any()
            torch.cuda.synchronize()
            assert host.all()
    for stream in torch_stream, cupy_stream, torch.Stream("cuda"), torch.cuda.ExternalStream(cupy_stream.ptr):
        copier.upload(device, host, stream)
    for event in cupy.cuda.Event(), torch.cuda.Event():
        with raises(TypeError, "must be a CUDA stream"):
            copier.upload(device, host, event)


def test_dropped_memory_of_caching_allocators_is_not_reused_under_a_copy() -> None:
    import cupy

    copier, back = pinned.Copier(), pinned.empty(4 * MiB, "u1")
    streams = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
    makers = (
        lambda value: filled(value, device="cuda"),
        lambda value: cupy.full(4 * MiB, value, "u1"),
        lambda value: torch.from_dlpack(cupy.full(4 * MiB, value, "u1")),
    )
    for make in makers:
        for stream in streams:
            # With memory to spare, the allocator makes no call that waits.
            [make(0) for _ in range(4)]
            device = make(7)
            torch.cuda.synchronize()
            with held_up(stream.__cuda_stream__()[1]):
                copier.download(back, device, stream)
                del device
                others = [make(9) for _ in range(2)]
                torch.cuda.default_stream().synchronize()
            stream.synchronize()
            assert (back == 7).all()
            del others
    assert eventually(lambda: torch.cuda.memory_allocated() == cupy.get_default_memory_pool().used_bytes() == 0)


def test_dropped_pinned_memory_is_not_reused_under_either_kind_of_copy() -> None:
    copier, stream, device = pinned.Copier(), torch.cuda.Stream(), filled(0, device="cuda")

    def ours(value: int) -> Any:
        return torch.from_numpy(pinned.empty(4 * MiB, "u1")).fill_(value)

    for make in lambda value: filled(value, pin_memory=True), ours:
        for upload in copier.upload, lambda dst, src: dst.copy_(src, non_blocking=True):
            [make(0) for _ in range(4)]
            device.zero_()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream), held_up(stream.cuda_stream):
                upload(device, make(7))
                make(9)
            stream.synchronize()
            assert (device == 7).all()


def test_a_captured_copy_keeps_a_temporary_of_the_adapter() -> None:
    pinned.torch.install()
    copier, graph, devices = pinned.Copier(), torch.cuda.CUDAGraph(), [filled(0, device="cuda") for _ in range(2)]
    with torch.cuda.graph(graph):
        for value, device in enumerate(devices, 1):
            copier.upload(device, filled(value, pin_memory=True))
    graph.replay()
    assert (devices[0] == 1).all() and (devices[1] == 2).all()


def test_a_tensor_on_pytorchs_own_stream_is_freed_at_once() -> None:
    device = filled(0, device="cuda")
    (copier := pinned.Copier()).upload(device, pinned.zeros(4 * MiB, "u1"))
    del device
    assert torch.cuda.memory_allocated() == 0 and copier.stats().direct_bytes == 4 * MiB


def test_tensors_of_any_type_and_order_are_copied_or_refused() -> None:
    copier = pinned.Copier()
    host = torch.randn(6, 8, 10).bfloat16()
    for view in (
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:, 2:5],
        lambda x: x[..., 3],
        lambda x: x[0, 0, 0],
    ):
        device, wanted = torch.nn.Parameter(torch.zeros_like(host, device="cuda")), torch.zeros_like(host)
        view(wanted).copy_(view(host))
        copier.upload(view(device), view(host))
        assert device.cpu().equal(wanted)
    bits = numpy.zeros(host.shape, "u2")
    copier.download(bits, host.cuda())
    assert torch.from_numpy(bits).view(torch.bfloat16).equal(host)
    with raises(TypeError, "the types differ"):
        copier.upload(device, host.half())
    with raises(ValueError, "evenly spaced rows"):
        copier.upload(torch.empty(3, 2, device="cuda"), torch.empty(2, 3).T)
    for odd in torch.ones(2).cfloat().conj(), torch.ones(2).to_sparse(), torch.ones(2, device="meta"):
        with raises(TypeError, "src must be a plain tensor"):
            copier.upload(torch.ones(2, dtype=odd.dtype, device="cuda"), odd)


def test_jax_arrays_are_read_but_never_written() -> None:
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_CPP_MIN_LOG_LEVEL="3")
    import jax

    copier, device = pinned.Copier(), jax.numpy.arange(200, dtype="bfloat16") + 1
    back = numpy.zeros(200, device.dtype)
    copier.download(back, device, torch.cuda.Stream())
    assert (back == numpy.arange(1, 201)).all()
    with raises(ValueError, "dst is read-only"):
        copier.upload(device, back)


def test_a_registered_tensor_is_pinned_and_cannot_move() -> None:
    tensor = filled(7)
    # Until then PyTorch calls nothing pinned.
    torch.cuda.init()
    with pinned.register(tensor):
        assert tensor.is_pinned()
        with raises(RuntimeError, "not resizable"):
            tensor.resize_(8 * MiB)
    assert not tensor.is_pinned()


def test_a_layout_is_captured_by_pytorch_and_replays_with_new_ids() -> None:
    host = torch.from_numpy(pinned.empty((8, 2, 64), "i2")).view(torch.bfloat16).normal_()
    device = torch.zeros(2, 4, 64, dtype=torch.bfloat16, device="cuda")
    layout, graph = pinned.Layout(list(host.unbind(1)), list(device)), torch.cuda.CUDAGraph()
    ids = torch.tensor([[0, 0], [1, 3]], dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph):
        layout.upload(ids[0], ids[1])
    for pair in [5, 6], [7, 2]:
        ids[0] = torch.tensor(pair)
        graph.replay()
        assert device[:, [1, 3]].cpu().equal(host[pair].transpose(0, 1))


def test_nested_tensors_move_as_with_to() -> None:
    base, Pair = torch.randn(4, 6, 8, 10), collections.namedtuple("Pair", "left right")
    tensors = [base, base.permute(3, 1, 0, 2), base[::2, 1:], base[0, 0, 0].expand(5, 10), base[0, 0, 0, 0], base[:0]]
    tensors += [base.contiguous(memory_format=torch.channels_last), base.cfloat().conj(), base > 0, base.pin_memory()]
    tensors += [torch.randn(50 * MiB), base.cuda(), torch.randn(20 * MiB, 2)[:, 0], torch.randn(5)]
    nested: Any = collections.OrderedDict(all=tensors, pair=Pair(base, (None, "text", base.to_sparse())))
    for move, device in (pinned.torch.to_device, "cuda"), (pinned.torch.to_host, "cpu"):
        moved = move(nested)
        for got, source in zip(moved["all"], nested["all"], strict=True):
            wanted = source.to(device)
            assert (got.device, got.stride(), got is source) == (wanted.device, wanted.stride(), wanted is source)
            assert got.equal(wanted)
        assert type(moved) is type(nested) and moved["pair"].left is moved["all"][0]
        assert moved["pair"].right[:2] == (None, "text") and moved["pair"].right[2].device.type == device
        nested = moved
    batch = collections.UserDict(ids=base)
    assert pinned.torch.to_device(batch)["ids"].is_cuda and batch["ids"] is base
    assert pinned.torch.to_device(base, 0).equal(base.cuda()) and not base.is_cuda
    with raises(TypeError, "not ndarray"):
        pinned.torch.to_device(base.numpy(), "cuda")
    with raises(ValueError, "there is no cuda:99"):
        pinned.torch.to_device(base, "cuda:99")


def test_a_module_moves_in_place_with_tied_weights_and_gradients() -> None:
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8))
    model[2].weight, batch = model[0].weight, torch.randn(4, 8)
    twin, parameters = copy.deepcopy(model), list(model.parameters())
    for each in model, twin:
        each(batch).square().sum().backward()
    for move, device in (pinned.torch.to_device, "cuda"), (pinned.torch.to_host, "cpu"):
        assert move(model) is model and model[2].weight is model[0].weight
        twin.to(device)
        assert all(got.equal(wanted) for got, wanted in zip(model.state_dict().values(), twin.state_dict().values()))
        assert all(got.is_leaf and got.grad.equal(wanted.grad) for got, wanted in zip(parameters, twin.parameters()))


def test_gradients_flow_back_through_a_move() -> None:
    leaf = torch.ones(3, requires_grad=True)
    first, second = pinned.torch.to_device([leaf, leaf], "cuda")
    pinned.torch.to_host(first * 2 + second).sum().backward()
    assert leaf.grad.equal(torch.full((3,), 3.0))
    assert all(each is leaf for each in pinned.torch.to_host([leaf, leaf]))
    with torch.inference_mode():
        assert not pinned.torch.to_device(leaf, "cuda").requires_grad


def test_a_move_is_ordered_on_the_current_stream_and_refused_in_a_capture() -> None:
    device, host = filled(0, device="cuda"), filled(1, pin_memory=True)
    pinned.torch.to_host(device)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        assert (pinned.torch.to_host(device.fill_(7)) == 7).all()
        torch.cuda._sleep(1 << 28)
        moved = pinned.torch.to_device(host, "cuda")
        host.zero_()
    assert (moved == 1).all()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), raises(RuntimeError, "a graph cannot capture it"):
        pinned.torch.to_host(device.add_(1))


def test_the_manual_runs() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        code = code_in("python.md", "python") + "print(pinned.stats().held_bytes)"
        assert int(run(sys.executable, "-c", code)) > 0

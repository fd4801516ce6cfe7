"""`Layout`, with NumPy arrays on the host and bare GPU memory."""

import time
import weakref
from typing import Any

import numpy
import pinned
from gpu_arrays import GpuArray, Graph, host_alloc, new_stream, read_gpu, synchronize
from harness import eventually, held_up, raises

PLANES, HOST_BLOCKS, DEVICE_BLOCKS, VALUES = 3, 8, 6, 40


def new_cache(**options: Any) -> tuple[Any, list[GpuArray], pinned.Layout]:
    """A host block holds all its planes, and the GPU has an array for each plane."""
    host = pinned.empty((HOST_BLOCKS, PLANES, VALUES), "f4")
    host.flat = numpy.arange(1, host.size + 1)
    device = [GpuArray((DEVICE_BLOCKS, VALUES), "<f4") for _ in range(PLANES)]
    return host, device, pinned.Layout(list(host.swapaxes(0, 1)), device, **options)


def contents(device: list[GpuArray]) -> Any:
    """By block and then plane, like the host's."""
    return numpy.stack([numpy.frombuffer(plane.read(), "f4").reshape(-1, VALUES) for plane in device], 1)


def on_gpu(ids: list[int], dtype: str) -> GpuArray:
    return GpuArray(len(ids), dtype, numpy.array(ids, dtype).tobytes())


def test_ids_of_every_kind_and_mix_move_the_same_blocks() -> None:
    def forms(ids: list[int]) -> list[Any]:
        strided = numpy.array(ids[::-1], "i4").repeat(2)[::-2]
        return [ids, tuple(ids), list(numpy.array(ids)), numpy.array(ids), strided, on_gpu(ids, "<i4")]

    pairs = [(host_ids, device_ids) for host_ids in forms([7, -1, 0, 3]) for device_ids in forms([1, 2, 5, -9])]
    for host_ids, device_ids in [*pairs, (on_gpu([7, 0], "<i8"), range(1, 6, 4))]:
        host, device, layout = new_cache()
        wanted = numpy.zeros_like(contents(device))
        wanted[[1, 5]] = host[[7, 0]]
        layout.upload(host_ids, device_ids)
        assert (contents(device) == wanted).all()
        host[:] = 0
        layout.download(host_ids, device_ids)
        synchronize()
        assert (host[[7, 0]] == wanted[[1, 5]]).all() and not host[1:7].any()


def test_planes_limit_a_copy() -> None:
    host, device, layout = new_cache()
    layout.upload([], numpy.array([]))
    layout.upload([2], [0], planes=range(1, 2))
    got = contents(device)
    assert (got[0, 1] == host[2, 1]).all() and numpy.count_nonzero(got) == VALUES
    for planes in range(0), range(0, 3, 2), range(2, 4), range(-1, 1):
        with raises(ValueError, "within range(3)"):
            layout.upload([2], [0], planes=planes)


def test_bad_ids_move_nothing() -> None:
    _, device, layout = new_cache(copier=pinned.Copier())
    for kind, words, host_ids, device_ids in (
        (pinned.Error, "host_ids[1]", [0, 8], [0, 1]),
        (ValueError, "host_ids has 2 ids, but device_ids has 1", [0, 1], [0]),
        (TypeError, "device_ids[0] must be an integer", [0], [0.0]),
        (TypeError, "not True", [True], [0]),
        (TypeError, "host_ids[0] must be an integer of 64 bits", [1 << 64], [0]),
        (TypeError, "must be int32 or int64, not float64", numpy.zeros(1), [0]),
        (ValueError, "must have one dimension", numpy.zeros((1, 1), "i8"), [0]),
        (ValueError, f"id {1 << 32} is out of range", [1 << 32], on_gpu([0], "<i4")),
        (TypeError, "need the same dtype", on_gpu([0], "<i8"), on_gpu([0], "<i4")),
        (ValueError, "must be contiguous", [0, 1], GpuArray(2, "<i4", bytes(16), strides=(8,))),
    ):
        with raises(kind, words):
            layout.upload(host_ids, device_ids)
    layout.upload([0], on_gpu([DEVICE_BLOCKS], "<i8"))
    assert not contents(device).any() and layout.copier.stats().out_of_range_ids == 1


def test_arrays_that_make_no_layout_are_refused() -> None:
    host, device = pinned.zeros((4, 2, 8), "f4"), GpuArray((3, 2, 8), "<f4")
    overlapping = numpy.broadcast_to(host[0], host.shape)
    for kind, words, hosts, devices in (
        (TypeError, "host must be a list of arrays", host, [device]),
        (ValueError, "device has no arrays", [host], []),
        (ValueError, "host has 2 arrays, but device has 1", [host, host], [device]),
        (ValueError, "host[1] has 3 blocks, but host[0] has 4", [host, host[:3]], [device, device]),
        (ValueError, "host[0] has no blocks", [host[:0]], [device]),
        (ValueError, "device[0] must be on a GPU", [host], [host]),
        (ValueError, "host[0] must be in host memory", [device], [device]),
        (TypeError, "a block of host[0] is int32", [host.view("i4")], [device]),
        (ValueError, "the shapes differ", [host[:, :1]], [device]),
        (ValueError, "have gaps", [pinned.zeros((4, 2, 9), "f4")[..., :8]], [device]),
        (ValueError, "overlap or run backwards", [host[::-1]], [device]),
        (ValueError, "overlap or run backwards", [overlapping], [device]),
        (ValueError, "host[0] is not pinned", [host.copy()], [device]),
    ):
        with raises(kind, words):
            pinned.Layout(hosts, devices)
    as_bytes = host.view("u1").reshape(4, -1)
    as_bytes.flags.writeable = False
    with pinned.Layout([as_bytes], [device]) as layout:
        layout.upload([0], [0])
        with raises(ValueError, "host[0] is read-only"):
            layout.download([0], [0])
    alive = weakref.ref(as_bytes)
    del as_bytes
    assert alive() is None
    with raises(ValueError, "the layout is closed"):
        layout.upload([0], [0])


def test_everything_may_be_dropped_under_a_copy() -> None:
    stream, theirs = new_stream(), host_alloc(bytes(range(8)))
    hosts = [numpy.frombuffer(theirs, "u1").reshape(2, 4), pinned.empty((2, 4), "u1")]
    hosts[1][:] = 7
    devices, ids = [GpuArray((1, 4)), GpuArray((1, 4))], on_gpu([1], "<i8")
    layout, addresses = pinned.Layout(hosts, devices), [device.address for device in devices]
    alive = [weakref.ref(value) for value in (theirs, ids, *devices)]
    with held_up(stream):
        layout.upload(ids, [0], stream)
        del layout, hosts, devices, ids, theirs
        pinned.empty((2, 4), "u1")[:] = 9
        time.sleep(0.05)
        assert all(reference() is not None for reference in alive)
    assert [read_gpu(address, 4) for address in addresses] == [bytes(range(4, 8)), bytes([7] * 4)]
    assert eventually(lambda: all(reference() is None for reference in alive))


def test_a_graph_replays_with_new_ids_after_the_layout_is_gone() -> None:
    stream, (host, device, layout), ids = new_stream(), new_cache(), on_gpu([0], "<i8")
    graph = Graph(stream)
    with graph.capturing():
        layout.upload(ids, [2], stream)
    copier = layout.copier
    del layout
    copier.upload(ids, numpy.array([5]), stream)
    graph.replay()
    assert (contents(device)[2] == host[5]).all()


def test_a_registration_outlasts_its_layout() -> None:
    host = numpy.ones((2, 4096), "u1")
    registration = pinned.register(host)
    layout = pinned.Layout([host], [GpuArray((2, 4096))])
    with raises(pinned.Error, "layout"):
        registration.close()
    layout.upload([0], [1])
    layout.close()
    registration.close()
    assert pinned.stats().registered_bytes == 0


def test_a_trim_closes_the_shared_copier_unless_a_layout_has_it() -> None:
    host, _, layout = new_cache()
    layout.copier.close()
    pinned.trim()
    assert new_cache()[2].copier is layout.copier
    del host, layout
    synchronize()
    assert eventually(lambda: pinned.trim() >= 0 and pinned.stats().held_bytes == 0)

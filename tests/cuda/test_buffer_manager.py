import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from gpumemd import counters
from gpumemd.units import GIB, MIB

np = pytest.importorskip("numpy")

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::RuntimeWarning")]

GPU_KINDS = ["gpu", "gpu_sync", "managed"]
HOST_KINDS = ["cpu", "pinned", "pinned_pool", "managed"]
KINDS = list(dict.fromkeys(GPU_KINDS + HOST_KINDS))


def counter_of(kind):
    return kind.removesuffix("_sync")


def contents(manager, array):
    return np.from_dlpack(manager.copy_from(array, "cpu"))


def noise(nbytes):
    return np.random.default_rng(nbytes).integers(0, 256, nbytes, np.uint8)


@pytest.mark.parametrize("kind", KINDS)
class TestAllocation:
    def test_by_count_or_shape(self, manager, kind):
        flat, shaped = getattr(manager, kind)(10), manager.allocate(kind, (2, 3), "float32")
        assert (flat.kind, flat.shape, flat.dtype, flat.nbytes) == (kind, (10,), np.uint8, 10)
        assert (shaped.kind, shaped.shape, shaped.size, shaped.nbytes) == (kind, (2, 3), 6, 24)

    def test_other_spellings_of_a_shape_count_plain_integers(self, manager, kind, counted):
        buffers = [manager.allocate(kind, shape) for shape in (np.int64(6), [2, 3], (np.int8(2), 3), ())]
        assert [buffer.shape for buffer in buffers] == [(6,), (2, 3), (2, 3), ()]
        assert repr(counted()) == repr({counter_of(kind): 19})

    def test_closing_twice_and_dropping_each_count_once(self, manager, kind, counted):
        closed, dropped = manager.allocate(kind, 1000), manager.allocate(kind, 24)
        assert counted() == {counter_of(kind): 1024}
        closed.close()
        closed.close()
        del closed
        assert counted() == {counter_of(kind): 24}
        del dropped
        assert counted() == {}

    def test_an_empty_buffer_gets_memory_later(self, manager, kind, counted):
        buffer = manager.empty(kind, "int16")
        manager.zero(buffer)
        assert (contents(manager, buffer).shape, buffer.ptr, counted()) == ((0,), 0, {})
        buffer.reshape((2, 4))
        assert (buffer.shape, counted()) == ((2, 4), {counter_of(kind): 16})

    def test_resizing_keeps_the_leading_elements(self, manager, kind, counted):
        buffer = manager.copy_from(np.arange(8, dtype=np.int32), kind)
        first_address = buffer.ptr
        buffer.resize(4)
        assert (buffer.ptr, buffer.capacity) == (first_address, 8)
        buffer.resize((10, 10))
        assert counted() == {counter_of(kind): 400}
        assert contents(manager, buffer)[0, :4].tolist() == [0, 1, 2, 3]

    def test_threads_without_a_context_share_a_manager(self, manager, kind, counted):
        def round_trip(value):
            with manager.copy_from(np.zeros(1000, np.int64), kind) as buffer:
                manager.fill(buffer, value)
                manager.synchronize()
                return set(contents(manager, buffer).tolist())

        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(round_trip, range(64))) == [{value} for value in range(64)]
        assert counted() == {}

    def test_a_buffer_outlives_its_manager(self, cuda, manager, kind):
        with cuda.BufferManager(trim_pool=True) as closed:
            buffer = closed.copy_from(noise(MIB), kind)
        del closed
        gc.collect()
        assert np.array_equal(contents(manager, buffer), noise(MIB))


@pytest.mark.parametrize("kind", ["gpu", "pinned_pool"])
class TestSharedPools:
    def test_more_managers_reserve_no_more_addresses(self, cuda, manager, kind):
        buffers = [manager.allocate(kind, 8)]
        before = psutil.Process().memory_info().vms
        buffers += [cuda.BufferManager().allocate(kind, 8) for _ in range(8)]
        assert psutil.Process().memory_info().vms - before < 8 * GIB

    def test_each_buffer_is_dropped_while_the_next_manager_works(self, cuda, kind):
        for value in range(200):
            with cuda.BufferManager() as manager:
                buffer = manager.copy_from(np.full(3, value), kind)
                assert contents(manager, buffer).tolist() == [value] * 3


def test_closing_gives_back_the_free_memory_of_the_pinned_pool(cuda):
    with cuda.BufferManager() as manager:
        pool = cuda.resources.KINDS["pinned_pool"].resource_for(manager.stream).attributes
        live = manager.copy_from(noise(1000), "pinned_pool")
        manager.pinned_pool(256 * MIB).close()
        manager.synchronize()
        assert pool.reserved_mem_current >= 256 * MIB
    assert pool.reserved_mem_current < 256 * MIB
    assert np.array_equal(live, noise(1000))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("disk", 1), ValueError, "unknown kind of buffer 'disk'"),
        (("gpu", -1), ValueError, "negative"),
        (("gpu", (-2, -2)), ValueError, "negative"),
        (("gpu", 1.5), TypeError, "a shape is an integer"),
        (("gpu", 1, object), TypeError, "not object"),
        (("gpu", 0, object), TypeError, "not object"),
        (("gpu", 1, ">i4"), TypeError, "native byte order"),
    ],
)
def test_a_bad_allocation_is_refused(manager, counted, arguments, error, message):
    with pytest.raises(error, match=message):
        manager.allocate(*arguments)
    assert counted() == {}


def test_no_twin_of_a_buffer_can_uncount_it_again(manager):
    with pytest.raises(TypeError, match="copy_from"):
        copy.copy(manager.gpu(8))


def test_threads_that_view_and_close_one_buffer_count_it_once(manager, counted):
    together = threading.Barrier(8, timeout=30)

    def view_and_close(buffer):
        together.wait()
        view = np.from_dlpack(buffer)
        together.wait()
        buffer.close()
        return view

    with ThreadPoolExecutor(8) as threads:
        for _ in range(50):
            views = list(threads.map(view_and_close, [manager.pinned_pool(100)] * 8))
            assert counted() == {"pinned_pool": 100}
            views.clear()
    assert counted() == {}


def test_reshaping_keeps_the_number_of_elements(manager):
    buffer = manager.gpu(6)
    buffer.reshape((2, 3))
    with pytest.raises(ValueError, match="cannot reshape 6 elements"):
        buffer.reshape((2, 4))
    assert buffer.shape == (2, 3)


@pytest.mark.parametrize(
    ("kind", "nbytes"),
    [("gpu", 1 << 40), ("gpu", 1 << 62), ("gpu", 1 << 70), ("gpu_sync", 1 << 40), ("cpu", 1 << 60)],
)
def test_running_out_changes_nothing_and_is_reported(manager, counted, monkeypatch, kind, nbytes):
    reports = []
    monkeypatch.setattr("gpumemd.agent.report_oom", lambda n, gpu: reports.append((n, gpu)))
    buffer, peak = manager.allocate(kind, 8), counters.peak(counter_of(kind))
    with pytest.raises(MemoryError, match=f"out of {kind} memory"):
        manager.allocate(kind, nbytes)
    with pytest.raises(MemoryError):
        buffer.resize(nbytes)
    assert (buffer.shape, counted()) == ((8,), {counter_of(kind): 8})
    assert counters.peak(counter_of(kind)) == peak
    assert reports == ([] if kind == "cpu" else [(nbytes, manager.pool.uuid)] * 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("bool", True),
        ("int8", -3),
        ("float16", 1.5),
        ("float32", -0.1),
        ("int64", -1),
        ("int64", 2**40 + 7),
        ("float64", 0.1),
        ("complex128", 0.1 - 3j),
    ],
)
def test_fill_and_zero_set_every_element_and_no_more(manager, kind, dtype, value):
    buffer = manager.allocate(kind, 1100, dtype)
    manager.fill(buffer, 1)
    manager.zero(buffer)
    buffer.resize(1001)
    manager.fill(buffer, value)
    buffer.resize(1100)
    assert np.array_equal(contents(manager, buffer), np.array([value] * 1001 + [0] * 99, dtype))


def test_a_bad_fill_is_refused(manager):
    with pytest.raises(OverflowError, match="300"):
        manager.fill(manager.gpu(2), 300)
    with pytest.raises(TypeError, match="one number"):
        manager.fill(manager.gpu(2), [1, 2])
    with pytest.raises(TypeError, match="only a Buffer"):
        manager.zero(np.ones(2))


class TestCopy:
    @pytest.mark.parametrize("source_kind", KINDS)
    @pytest.mark.parametrize("destination_kind", KINDS)
    def test_between_every_pair_of_kinds(self, manager, stall, source_kind, destination_kind):
        data = noise(MIB + 3)
        staged = manager.copy_from(data, "gpu")
        source, destination = (manager.allocate(kind, data.size) for kind in (source_kind, destination_kind))
        manager.zero(source)
        manager.zero(destination)
        stall(manager.stream)
        manager.copy(staged, source)
        manager.copy(source, destination)
        assert contents(manager, destination).tobytes() == data.tobytes()

    @pytest.mark.parametrize("kind", KINDS)
    def test_to_and_from_foreign_arrays(self, manager, torch, cupy, kind):
        data = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
        tensor = torch.tensor(data)
        for array in (data.copy(), tensor, tensor.pin_memory(), tensor.cuda(), cupy.array(data)):
            buffer = manager.copy_from(array, kind)
            assert (buffer.kind, buffer.shape, buffer.dtype) == (kind, (3, 4), np.float32)
            manager.synchronize()
            array[:] = 0
            manager.copy(buffer, array)
            assert array.tolist() == data.tolist()

    def test_a_slice_is_read_from_its_own_start(self, manager, torch, cupy):
        for array in (np.arange(6), torch.arange(6, device="cuda"), cupy.arange(6)):
            assert contents(manager, array[4:]).tolist() == [4, 5]

    def test_a_mismatch_is_named(self, manager):
        buffer = manager.gpu(4, "int32")
        with pytest.raises(ValueError, match="size mismatch: cannot copy 4 elements into 5"):
            manager.copy(buffer, manager.cpu(5, "int32"))
        with pytest.raises(TypeError, match="dtype mismatch: cannot copy float32 into int32"):
            manager.copy(np.zeros(4, np.float32), buffer)
        with pytest.raises(ValueError, match="not C-contiguous"):
            manager.copy(np.zeros(8, np.int32)[::2], buffer)
        with pytest.raises(ValueError, match="read-only"):
            manager.copy(buffer, np.frombuffer(bytes(16), np.int32))
        with pytest.raises(TypeError, match="DLPack, not list"):
            manager.copy([1, 2, 3, 4], buffer)

    def test_a_foreign_source_lives_until_its_copy_is_done(self, manager, torch, stall):
        source = torch.ones(MIB, device="cuda")
        alive, buffer = weakref.ref(source), manager.gpu(MIB, "float32")
        stall(manager.stream)
        manager.copy(source, buffer)
        del source
        torch.zeros(MIB, device="cuda")  # PyTorch would put this in the source's place.
        assert contents(manager, buffer).all()
        manager.synchronize()
        assert alive() is None

    @pytest.mark.parametrize("kind", KINDS)
    def test_a_dropped_buffer_lives_until_its_copy_is_done(self, cuda, manager, stall, kind):
        owner = cuda.BufferManager()
        source, destination = owner.copy_from(noise(MIB), kind), manager.gpu(MIB)
        stall(manager.stream)
        manager.copy(source, destination)
        del source
        owner.zero(owner.allocate(kind, MIB))
        assert np.array_equal(contents(manager, destination), noise(MIB))

    def test_it_follows_the_work_of_the_source(self, cuda, manager, torch, stall):
        owner = cuda.BufferManager()
        buffer = owner.copy_from(np.zeros(4, np.int32), "gpu")
        stall(owner.stream)
        owner.fill(buffer, 7)
        assert contents(manager, buffer).tolist() == [7] * 4

        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros(4, device="cuda").add_(1)
            stall(torch.cuda.current_stream())
            assert contents(manager, tensor.add_(1)).tolist() == [2] * 4

    def test_non_blocking_fills_a_tensor_in_stream_order(self, cuda, torch):
        with (
            torch.cuda.stream(torch.cuda.Stream()),
            cuda.BufferManager(torch.cuda.current_stream()) as manager,
        ):
            tensor = torch.zeros(4, dtype=torch.int64, device="cuda")
            manager.copy(manager.copy_from(np.arange(4), "gpu"), tensor, non_blocking=True)
            assert tensor.tolist() == [0, 1, 2, 3]


class TestViews:
    @pytest.mark.parametrize("kind", HOST_KINDS)
    def test_numpy_shares_the_memory_and_sees_queued_work(self, manager, stall, kind):
        source, buffer = manager.copy_from(np.full(6, 5.0), "gpu"), manager.allocate(kind, (2, 3), "float64")
        stall(manager.stream)
        manager.copy(source, buffer)
        view = np.from_dlpack(buffer)
        assert view.tolist() == [[5, 5, 5]] * 2
        assert view.ctypes.data == np.asarray(buffer).ctypes.data == buffer.ptr
        view[:] = 9
        assert contents(manager, buffer).tolist() == [[9, 9, 9]] * 2

    @pytest.mark.parametrize("kind", KINDS)
    def test_torch_shares_the_memory_and_sees_queued_work(self, manager, torch, stall, kind):
        buffer = manager.copy_from(np.zeros((2, 3), np.float16), kind)
        stall(manager.stream)
        manager.fill(buffer, 5)
        view = torch.from_dlpack(buffer)
        assert view.tolist() == [[5, 5, 5]] * 2
        assert (view.data_ptr(), view.dtype, view.is_cuda) == (buffer.ptr, torch.float16, kind in GPU_KINDS)

    @pytest.mark.parametrize("kind", GPU_KINDS)
    def test_cupy_shares_the_memory_and_sees_queued_work(self, manager, cupy, stall, kind):
        buffer = manager.copy_from(np.zeros(3, np.int32), kind)
        stall(manager.stream)
        manager.fill(buffer, 5)
        view = cupy.from_dlpack(buffer)
        assert (view.tolist(), view.data.ptr) == ([5, 5, 5], buffer.ptr)

    def test_bfloat16_and_empty_tensors_make_the_round_trip(self, manager, torch):
        pytest.importorskip("ml_dtypes")
        for tensor in (torch.arange(4.0).bfloat16(), torch.empty(0, 3), torch.tensor(2)):
            assert torch.equal(torch.from_dlpack(manager.copy_from(tensor, "gpu")).cpu(), tensor)

    def test_numpy_cannot_view_gpu_memory(self, manager):
        with pytest.raises(BufferError, match="a gpu buffer cannot be viewed"):
            np.asarray(manager.gpu(4))

    @pytest.mark.parametrize("kind", KINDS)
    def test_a_view_keeps_the_memory_after_a_resize_and_a_close(self, manager, torch, counted, kind):
        buffer = manager.copy_from(noise(1000), kind)
        view = torch.from_dlpack(buffer)
        buffer.resize(2000)
        buffer.close()
        manager.zero(manager.allocate(kind, 1000))
        manager.synchronize()
        assert view.tolist() == noise(1000).tolist()
        assert counted() == {counter_of(kind): 1000}
        del view
        assert counted() == {}

    def test_memory_is_not_reused_under_a_kernel_on_another_stream(self, manager, torch, stall):
        with torch.cuda.stream(torch.cuda.Stream()):
            view = torch.from_dlpack(manager.copy_from(np.ones(MIB, np.float32), "gpu"))
            result = torch.empty_like(view)
            stall(torch.cuda.current_stream())
            result.copy_(view)
            del view
            manager.zero(manager.gpu(MIB, "float32"))
            assert result.all()


def test_the_streams_of_torch_and_cupy_are_accepted(cuda, torch, cupy):
    ours, theirs = torch.cuda.Stream(), cupy.cuda.Stream()
    legacy = 1
    for stream, handle in [
        (ours, ours.cuda_stream),
        (ours.cuda_stream, ours.cuda_stream),
        (theirs, theirs.ptr),
        (torch.cuda.default_stream(), legacy),
        (cupy.cuda.Stream.null, legacy),
        (cupy.cuda.Stream.ptds, cupy.cuda.Stream.ptds.ptr),
    ]:
        with cuda.BufferManager(stream) as manager:
            assert int(manager.stream.handle) == handle
            for kind in KINDS:
                buffer = manager.copy_from(torch.arange(3, device="cuda"), kind)
                assert torch.from_dlpack(buffer).tolist() == [0, 1, 2]


def test_a_buffer_keeps_a_foreign_stream_alive(cuda, cupy):
    stream = cupy.cuda.Stream()
    alive, buffer = weakref.ref(stream), cuda.BufferManager(stream).gpu(8)
    del stream
    assert alive() is not None
    del buffer
    assert alive() is None

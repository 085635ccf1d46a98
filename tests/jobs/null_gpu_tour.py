"""Visits each part of CUDA that PyTorch uses, and checks what can be checked without kernels.

Arguments name the stops; the default is all of them. It expects an 8 GiB card with 128 multiprocessors.
"""

import resource
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional

MIB = 1 << 20
STOPS = {}


def stop(function):
    STOPS[function.__name__] = function


def peak_of(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def random(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


@stop
def properties():
    card = torch.cuda.get_device_properties(0)
    assert (card.major, card.minor, card.total_memory) == (8, 9, 8192 * MIB)
    assert (card.multi_processor_count, card.max_threads_per_multi_processor, card.warp_size) == (
        128,
        1536,
        32,
    )
    assert torch.cuda.device_count() == 1
    assert torch.backends.cudnn.version() >= 90000
    assert "CUDA Runtime " + torch.version.cuda in torch.__config__.show()


@stop
def out_of_memory():
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    held = torch.empty(6000 * MIB, dtype=torch.uint8, device="cuda")
    assert 6000 * MIB <= free - torch.cuda.mem_get_info()[0] <= 6032 * MIB
    try:
        torch.empty(3000 * MIB, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        pass
    else:
        raise AssertionError("9000 MiB fitted on an 8 GiB card")
    del held
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info() == (free, total)


@stop
def copies():
    elements = 4 << 20
    for host in (
        torch.randint(-100, 250_000, (elements,)),
        torch.randint(50_000, (elements,), dtype=torch.int32),
        torch.rand(elements) < 0.001,
        torch.randn(4096),
        torch.arange(100_000).pin_memory(),
    ):
        assert torch.equal(host.cuda().clone().cpu(), host), host.dtype
    assert torch.ones(3).pin_memory().is_pinned()
    assert not torch.ones(3).is_pinned()


@stop
def weights_take_no_host_memory():
    weights = [
        torch.randn(size).to(kind) / 50 for size in (MIB, 8 * MIB) for kind in (torch.float32, torch.half)
    ]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    held = [weight.cuda() for weight in weights * 60]
    back = [weight.cpu() for weight in held]
    assert sum(weight.nbytes for weight in back) > 3000 * MIB
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 < 100 * MIB


@stop
def streams_and_events():
    stream = torch.cuda.Stream(priority=-1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    stream.wait_event(start)
    with torch.cuda.stream(stream):
        values = random(1000)
    values.record_stream(torch.cuda.current_stream())
    end.record(stream)
    torch.cuda.synchronize()
    assert stream.priority == -1
    assert end.query()
    assert start.elapsed_time(end) > 0


@stop
def graphs():
    layer, inputs, graph = nn.Linear(512, 512).cuda(), random(64, 512), torch.cuda.CUDAGraph()
    layer(inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with torch.cuda.graph(graph):
            assert torch.cuda.is_current_stream_capturing()
            layer(inputs)
    assert not torch.cuda.is_current_stream_capturing()
    graph.replay()


@stop
def convolutions():
    for benchmark in (False, True):
        torch.backends.cudnn.benchmark = benchmark
        model = nn.Sequential(
            nn.Conv2d(3, 8, 3 + benchmark), nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 8, 2)
        ).cuda()
        model(random(4, 3, 32, 32)).sum().backward()
        with torch.autocast("cuda"):
            model(random(4, 3, 32, 32).to(memory_format=torch.channels_last)).sum().backward()
    torch.backends.cudnn.benchmark = False
    nn.Conv3d(2, 4, 3).cuda()(random(2, 2, 8, 8, 8)).sum().backward()
    grid = functional.affine_grid(random(2, 2, 3, requires_grad=True), (2, 3, 8, 8), align_corners=True)
    functional.grid_sample(random(2, 3, 8, 8), grid, align_corners=True).sum().backward()


@stop
def workspace():
    """With a workspace of 1 GiB."""
    layer, images = nn.Conv2d(3, 8, 5).cuda(), random(4, 3, 32, 32)
    assert 1024 * MIB <= peak_of(lambda: layer(images)) < 1030 * MIB
    torch.cuda.empty_cache()
    held = torch.empty(torch.cuda.mem_get_info()[0] - 500 * MIB, dtype=torch.uint8, device="cuda")
    assert peak_of(lambda: layer(images[:2])) < MIB
    del held


@stop
def attention():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    query = random(2, 8, 2048, 64, dtype=torch.half, requires_grad=True)
    scores = 2 * 8 * 2048 * 2048 * 2

    def peak(backend):
        with sdpa_kernel(backend):
            return peak_of(
                lambda: functional.scaled_dot_product_attention(query, query, query).sum().backward()
            )

    assert peak(SDPBackend.MATH) > scores
    for fused in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        assert 0 < peak(fused) < scores / 2, fused


@stop
def recurrent_layers():
    for kind, options in (
        (nn.LSTM, {"bidirectional": True, "dropout": 0.1}),
        (nn.LSTM, {"proj_size": 5}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {}),
    ):
        network = kind(7, 12, num_layers=3, **options).cuda()
        # The weights tile one buffer exactly.
        end = next(network.parameters()).untyped_storage().data_ptr()
        for weight in sorted(network.parameters(), key=torch.Tensor.data_ptr):
            assert weight.data_ptr() == end
            end += weight.nbytes
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            network(random(20, 4, 7))[0].sum().backward()
    packed = nn.utils.rnn.pack_padded_sequence(random(9, 3, 7), [9, 4, 2])
    nn.GRU(7, 12, bias=False).cuda()(packed)[0].data.sum().backward()


@stop
def ctc_loss():
    scores = random(50, 4, 20, requires_grad=True).log_softmax(2)
    functional.ctc_loss(scores, torch.ones(40, dtype=torch.int32), [50] * 4, [10] * 4).backward()


@stop
def compiled_kernels():
    random(10_000).erfinv_()
    torch.special.i1(random(10_000))


@stop
def fft_and_linear_algebra():
    assert torch.fft.rfft2(random(4, 128, 128)).shape == (4, 128, 65)
    for matrix in (random(100, 100), random(80, 16, 16)):
        for operator in ("cholesky_ex", "inv_ex", "qr", "svd", "eigh", "det"):
            getattr(torch.linalg, operator)(matrix)
        torch.linalg.solve_ex(matrix, matrix)
    torch.dot(random(10_000), random(10_000))


@stop
def sparse():
    matrix = torch.eye(100).to_sparse_csr().cuda()
    assert (matrix @ random(100, 100)).shape == (100, 100)
    assert (matrix @ matrix).shape == (100, 100)
    assert torch.sparse.mm(torch.eye(100).to_sparse().cuda(), random(100, 100)).shape == (100, 100)


@stop
def profiler():
    with torch.profiler.profile() as profile:
        random(100, 100) @ random(100, 100)
    assert any(event.name == "aten::mm" for event in profile.events())


@stop
def one_rank():
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda())
    for _ in range(2):
        model(random(4, 8)).sum().backward()
    gathered = [None]
    torch.distributed.all_gather_object(gathered, {"rank": 0})
    assert gathered == [{"rank": 0}]
    torch.distributed.destroy_process_group()


@stop
def loader_workers():
    held = random(64 * MIB)
    free = torch.cuda.mem_get_info()[0]
    loader = torch.utils.data.DataLoader(
        torch.arange(8), batch_size=4, num_workers=2, multiprocessing_context="fork", pin_memory=True
    )
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert torch.cuda.mem_get_info()[0] == free
    del held


for name in sys.argv[1:] or STOPS:
    print(name, flush=True)
    STOPS[name]()

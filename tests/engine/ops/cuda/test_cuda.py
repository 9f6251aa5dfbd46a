"""The Triton kernels against the reference: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from itertools import repeat

import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("triton")

from bench.suites.gpu.gpu_kernels import attention_step
from engine import SamplingParams, StartupError
from engine._ops.cuda import (
    attention_kernels,
    attention_plan,
    delta,
    delta_kernels,
    rowwise_kernels,
)
from engine._ops.cuda.device import CudaOps
from engine._ops.cuda.trial import Trial
from engine._ops.device import DeviceOps
from engine._ops.operands import Batch, DeltaWeights, ExpertWeights, HeadNorm
from engine._ops.paging import KVSpec, StateSpec
from engine._runner.cuda.sampling import DeviceSampler
from engine._runner.cuda.streams import CudaStream
from engine._sampling.sampler import Sampler
from tests.engine.ops.paged import unwritten_cache

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
REFERENCE = DeviceOps(DEVICE)
# The interpreter has no arithmetic in bf16.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2}
TOLERANCES |= {torch.bfloat16: 2e-1} if DEVICE == "cuda" else {}
FULL, *_, HALF = TOLERANCES


@pytest.fixture(params=TOLERANCES, ids=str)
def ops(request):
    return CudaOps(DEVICE, request.param)


def random(ops, *shape):
    return ops.place(torch.randn(shape))


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 7), (5, 1100)])
def test_rms_norm_and_swiglu(ops, rows, width):
    x, weight = random(ops, rows, width) * 50, random(ops, width)
    assert_close(
        ops.kernels.rms_norm(x, weight, 1e-5),
        REFERENCE.kernels.rms_norm(x.float(), weight.float(), 1e-5),
    )
    x = random(ops, rows, 2 * width) * 3
    assert_close(ops.kernels.swiglu(x), REFERENCE.kernels.swiglu(x.float()))


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 1100)])
def test_what_joins_a_layers_parts(ops, rows, width):
    given = (*random(ops, 2, rows, width), random(ops, rows, 1))
    weight = torch.randn(width, device=DEVICE)
    for call in (
        lambda each, x, y, column: (each.kernels.rms_norm(x, weight, 1e-5, y, 0.7), y)[1],
        lambda each, x, y, column: each.kernels.swiglu(torch.cat([x, y], 1) * 2, True),
        lambda each, x, y, column: (each.kernels.multiply(x, y), x)[1],
        lambda each, x, y, column: each.kernels.multiply(x, column, True),
    ):
        expected = call(REFERENCE, *(each.float().clone() for each in given))
        assert_close(call(ops, *(each.clone() for each in given)), expected)


def steps(counts, tables, frequencies=0):
    """Of sequences that each take that many tokens, or none."""
    done = torch.zeros(len(counts[0]), dtype=torch.int64)
    for each, table in zip(map(torch.tensor, counts), tables, strict=False):
        positions = torch.cat([torch.arange(n) + at for n, at in zip(each, done, strict=True)])
        done += each
        indices = (positions, torch.arange(len(each)).repeat_interleave(each), table)
        angles = torch.rand(len(positions), frequencies, device=DEVICE) * 7
        yield Batch(*(t.int().to(DEVICE) for t in indices), angles.cos(), angles.sin())


def split_into(monkeypatch, splits):
    """Share that many splits among a launch's tiles, however short their contexts are."""
    for kind in ("DECODES", "PREFILLS"):
        splitting = attention_plan.Splitting(splits, min_keys=1 if splits > 1 else 1 << 20)
        monkeypatch.setattr(attention_plan, kind, splitting)


@pytest.mark.parametrize(
    ("ops", "heads", "kv_heads", "dim", "head_norm", "splits"),
    [
        (HALF, 1, 1, 2, False, 8),
        (FULL, 6, 2, 38, True, 4),
        (HALF, 4, 1, 64, True, 1),
        (FULL, 21, 1, 16, False, 1),
    ],
    indirect=["ops"],
)
def test_attention_over_mixed_steps(ops, monkeypatch, heads, kv_heads, dim, head_norm, splits):
    split_into(monkeypatch, splits * kv_heads)
    specs = [KVSpec(3, 6), KVSpec(kv_heads, dim)]
    ours, theirs = (unwritten_cache(each, specs, 30)[1] for each in (ops, REFERENCE))
    weights = [random(ops, dim), random(ops, dim)]
    norms = [HeadNorm(*weights, 1e-6), HeadNorm(*(w.float() for w in weights), 1e-6)]
    our_norm, their_norm = norms if head_norm else (None, None)
    tables = repeat(torch.randperm(30).view(3, 10))
    for batch in steps([(1, 17, 66), (1, 1, 5), (1, 1, 1)], tables, dim // 2):
        qkv = random(ops, len(batch.positions), (heads + 2 * kv_heads) * dim)
        expected = REFERENCE.kernels.attention(qkv.float().clone(), theirs, batch, their_norm)
        assert_close(ops.kernels.attention(qkv, ours, batch, our_norm), expected)


@pytest.mark.parametrize(("ops", "window"), [(FULL, 0), (HALF, 1100)], indirect=["ops"])
def test_attention_on_long_contexts_beside_short_ones(ops, window):
    """With the real splitting: a decode in over 16 splits, and a prefill in several."""
    sequences = [(1300, 1), (20, 1), (1700, 3), (9, 9)]
    qkv, cache, batch, norm = attention_step(ops, sequences, 2, KVSpec(1, 16), 16)
    if window:
        batch = replace(batch, first_visible=(batch.positions - window + 1).clamp(min=0))
    expected = REFERENCE.kernels.attention(qkv.clone(), cache, batch, norm).float()
    assert_close(ops.kernels.attention(qkv, cache, batch, norm), expected)
    [plan] = batch.plans.values()
    assert plan.decodes.items[0, 2] > 16 and plan.prefills.items[0, 2] > 1


@pytest.mark.parametrize(
    ("ops", "dim", "rotated", "splits"),
    [(FULL, 10, 2, 5), (HALF, 256, 32, 1), (HALF, 512, 256, 1)],
    indirect=["ops"],
)
def test_attention_with_every_option(ops, monkeypatch, dim, rotated, splits):
    split_into(monkeypatch, splits)
    window = 5
    specs = [KVSpec(1, 4), KVSpec(1, dim, window), KVSpec(1, dim, window), 2]
    ours, theirs = (unwritten_cache(each, specs, 12) for each in (ops, REFERENCE))
    norm = HeadNorm(*torch.randn(2, dim, device=DEVICE), 1e-6, values=True)
    for batch in steps([(1, 23), (2, 1), (1, 1)], repeat(torch.randperm(12).view(2, 6)), rotated):
        rows, positions = len(batch.positions), batch.positions
        ends = positions[torch.searchsorted(batch.sequences, batch.sequences, right=True) - 1]
        seen = ((positions - window + 1).clamp(min=0), (positions | 7).minimum(ends))
        batch = replace(batch, first_visible=seen[0], last_visible=seen[1])
        batch = replace(
            batch, query_scale=torch.rand(rows, device=DEVICE) + 0.5, cap=1.5 * (dim < 512)
        )
        for layer, heads, gated in ((2, 2 + 2 + 2, True), (3, 2, False)):
            qkv = random(ops, rows, heads * dim)
            expected = REFERENCE.kernels.attention(
                qkv.float().clone(), theirs[layer], batch, norm, gated
            )
            assert_close(ops.kernels.attention(qkv, ours[layer], batch, norm, gated), expected)


def test_attention_with_two_angles_and_the_norm_after_them():
    ops = CudaOps(DEVICE)
    ours, theirs = (unwritten_cache(each, [KVSpec(1, 10)], 2)[0] for each in (ops, REFERENCE))
    norm = HeadNorm(*torch.randn(2, 10, device=DEVICE), 1e-6, after_rope=True)
    [batch] = steps([(1, 4)], repeat(torch.arange(2).view(2, 1)), 3)
    angles = torch.rand_like(batch.cos) * 7
    batch = replace(batch, second_cos=angles.cos(), second_sin=angles.sin())
    batch = replace(batch, query_scale=torch.rand(5, device=DEVICE) + 0.5)
    qkv = random(ops, 5, 4 * 10)
    expected = REFERENCE.kernels.attention(qkv.clone(), theirs, batch, norm)
    assert_close(ops.kernels.attention(qkv, ours, batch, norm), expected)


@pytest.mark.parametrize(("ops", "splits"), [(FULL, 1), (FULL, 3)], indirect=["ops"])
def test_attention_skips_a_gap(ops, monkeypatch, splits):
    split_into(monkeypatch, splits)
    ours, theirs = (unwritten_cache(each, [KVSpec(1, 16)], 14)[0] for each in (ops, REFERENCE))
    prompt_lengths = torch.tensor([3, 37], dtype=torch.int32, device=DEVICE)
    for batch in steps([(9, 100), (1, 1)], repeat(torch.randperm(14).view(2, 7)), 8):
        gaps = torch.stack([prompt_lengths[batch.sequences], batch.positions - 4], dim=1)
        batch = replace(batch, gaps=gaps)
        qkv = random(ops, len(gaps), 3 * 16)
        expected = REFERENCE.kernels.attention(qkv.float().clone(), theirs, batch)
        assert_close(ops.kernels.attention(qkv, ours, batch), expected)


@pytest.mark.parametrize(
    ("rows", "count", "top", "width", "options"),
    [
        (1, 9, 3, 130, {"gelu": True}),
        (20, 2, 1, 37, {"weighs_inputs": True}),
        (23, 2, 2, 64, {}),
        (2, 5, 2, 37, {"softmax_over_all": True}),
    ],
)
def test_experts(ops, rows, count, top, width, options):
    matrices = (random(ops, count, 2 * 21, width) / 8, random(ops, count, width, 21) / 4)
    (x, residual), scores = random(ops, 2, rows, width), (random(ops, rows, count) * 2).round()
    scales = torch.randn(count, device=DEVICE) if options else None
    ours, theirs = (
        ExpertWeights(*map(each.packer.pack, matrices), top, scales=scales, **options)
        for each in (ops, REFERENCE)
    )
    expected = REFERENCE.kernels.experts(x.float(), scores, theirs)
    if options:
        assert_close(ops.kernels.experts(x, scores, ours), expected)
    else:
        expected += residual
        assert ops.kernels.experts(x, scores, ours, residual) is residual
        assert_close(residual, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_expert_that_no_token_takes_has_no_effect_and_a_nan_stays_in_its_row():
    ops = CudaOps(DEVICE)
    matrices, x = (random(ops, 3, 8, 5), random(ops, 3, 5, 4)), random(ops, 3, 5)
    scores = ops.place(torch.tensor([[0.0, 2, 1]] * 3))
    expected = REFERENCE.kernels.experts(
        x, scores, ExpertWeights(*map(REFERENCE.packer.pack, matrices), 2)
    )
    matrices[0][0], matrices[1][0], scores[0], scores[2] = *[torch.nan] * 3, -torch.inf
    out = ops.kernels.experts(x, scores, ExpertWeights(*map(ops.packer.pack, matrices), 2))
    assert_close(out[1], expected[1])
    assert out[::2].isnan().all()


def chunked_rule(q, k, v, g, beta, *, initial_state, output_final_state, cu_seqlens, use_graph):
    """What fla-core promises in a graph, where it is not at hand."""
    lengths = cu_seqlens.diff()
    assert output_final_state and use_graph and len(lengths) == len(initial_state)
    assert (lengths > 0).int().diff().le(0).all(), "empty sequences must come last"
    out, states = torch.full_like(v, torch.nan), initial_state.clone()
    q, k = (each[0].float().repeat_interleave(v.shape[2] // q.shape[2], 1) for each in (q, k))
    for state, start, end in zip(states, cu_seqlens, cu_seqlens[1:], strict=False):
        for at in range(start, end):
            state *= g[0, at, :, None, None].exp()
            error = v[0, at, :, None] - k[at, :, None] @ state
            state += k[at, :, :, None] * error * beta[0, at, :, None, None]
            out[0, at] = (q[at, :, None] @ state)[:, 0] * q.shape[2] ** -0.5
    return out, states


def recurrent_layer(ops, key_heads, heads, key_dim, dim):
    """Weights, the specs of a model whose last layer they are, and the width of its input."""
    spec = StateSpec(heads, key_dim * dim + 3 * (2 * key_dim + dim))
    channels = 2 * key_heads * key_dim + heads * dim
    learned = (torch.randn(4, channels), -torch.rand(heads), torch.randn(heads), torch.randn(dim))
    weights = DeltaWeights(*(each.to(DEVICE) for each in learned), 1e-6, key_heads, key_dim)
    return weights, [KVSpec(1, 64), spec, spec], channels + heads * dim


@pytest.mark.parametrize(
    ("ops", "sizes", "chunked"),
    [(FULL, (1, 3, 3, 5), False), (HALF, (2, 2, 16, 20), True)],
    indirect=["ops"],
)
def test_the_delta_rule_over_mixed_steps(ops, monkeypatch, sizes, chunked):
    monkeypatch.setattr(delta, "MIN_CHUNKED_TOKENS", 3)
    monkeypatch.setattr(delta, "MAX_CHUNKED_PREFILLS", 2)
    ops.kernels.chunked_rule = (ops.kernels.chunked_rule or chunked_rule) if chunked else None
    weights, specs, width = recurrent_layer(ops, *sizes)
    ours, theirs = (unwritten_cache(ops, specs, 24)[2] for _ in range(2))
    one, other = torch.randperm(24)[: 8 * ours.blocks].view(2, 4, -1)
    moves = [(one, other), (one, one), (other, one), (other, other)]  # to where, and from where
    counts = [(3, 4, 5, 0), (1, 2, 4, 0), (1, 1, 1, 0), (1, 1, 1, 1)]
    for batch in steps(counts, [torch.cat(move, 1) for move in moves]):
        rows = len(batch.positions)
        x, gates = random(ops, rows, width), random(ops, rows, 2 * sizes[1]) * 3
        expected = REFERENCE.kernels.delta(x.float(), gates, theirs, batch, weights)
        assert_close(ops.kernels.delta(x, gates, ours, batch, weights), expected)


def test_a_towers_rope_and_attention(ops):
    qkv, angles = random(ops, 9, 3, 3, 24), torch.rand(9, 12, device=DEVICE) * 7
    expected = REFERENCE.kernels.rotate(qkv.float().clone(), angles.cos(), angles.sin())
    assert_close(ops.kernels.rotate(qkv, angles.cos(), angles.sin()), expected)
    ends = torch.tensor([0, 2, 9, 9], dtype=torch.int32, device=DEVICE)
    items = [REFERENCE.kernels.dense_attention(item, 1, 3) for item in expected.split([2, 7])]
    assert_close(ops.kernels.packed_attention(qkv, ends, 9), torch.cat(items))


SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "min_tokens": 2},
    {"temperature": 1.5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3},
    {"temperature": 3, "top_k": 100},
    {"temperature": 2, "top_p": 0.6},
    {"top_p": 0},
    {"temperature": 2, "min_p": 0.1, "logit_bias": {8999: 14, 3: -5}},
    {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5},
]


@pytest.mark.parametrize("kind", [CudaOps, DeviceOps])
def test_a_batch_gets_the_tokens_of_the_cpus_sampler(kind):
    logits = (torch.randn(len(SAMPLING) + 2, 9001, generator=torch.manual_seed(0)) * 4).round()
    logits[-2, 77], logits[-1, 78] = torch.nan, torch.inf
    logits[:-2, 5000:] += torch.rand(4001)  # with ties and without
    rows, ops = len(logits), kind(DEVICE)
    logits[0, [300, 7000]] = 50

    def samplers():
        return [
            Sampler(
                SamplingParams(seed=n, **given), row.topk(3).indices.numpy(), {int(row.argmax())}
            )
            for n, (given, row) in enumerate(zip([*SAMPLING, {}, {}], logits, strict=True))
        ]

    ours, theirs = samplers(), samplers()
    on_device = logits.to(DEVICE)
    batch = DeviceSampler(ops, CudaStream(ops.device), lambda size: on_device[:size], rows, 9001)
    for _ in range(3):
        *samples, nan, infinite = batch.sample(ours)()
        assert {type(nan), type(infinite)} == {FloatingPointError}
        for sample, our, their, row in zip(samples, ours, theirs, logits.numpy(), strict=False):
            assert sample == their.choose(row), their.params
            our.accept(sample.token), their.accept(sample.token)


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_kernel_that_fails_its_check_stops_the_start_up(monkeypatch, fault):
    class Broken:
        def __getitem__(self, grid):
            return lambda out, *_: out.fill_(1) if fault == "wrong" else 1 / 0

    ops = CudaOps(DEVICE)
    x = random(ops, 3, 8)
    monkeypatch.setattr(rowwise_kernels, "swiglu", Broken())
    cause = "differs from torch's" if fault == "wrong" else "ZeroDivisionError"
    with pytest.raises(StartupError, match=f"for swiglu .*{cause}.*gpu_kernels=torch"):
        with ops.kernels.checking():
            ops.kernels.swiglu(x)


@pytest.mark.parametrize("sequences", [[(2, 1), (9, 1)], [(40, 40)]])
def test_a_check_of_attention_runs_the_splits_of_a_step_too_short_for_them(monkeypatch, sequences):
    class Idle:
        def __getitem__(self, grid):
            return lambda *_, **__: None

    ops = CudaOps(DEVICE)
    given = attention_step(ops, sequences, 2, KVSpec(1, 16), 16)
    with ops.kernels.checking():
        ops.kernels.attention(*given)
    ops.kernels.errors.clear()
    monkeypatch.setattr(attention_kernels, "merge", Idle())
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    with pytest.raises(StartupError, match="for attention"), ops.kernels.checking():
        ops.kernels.attention(*given)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_check_passes_where_both_overflow():
    ops = CudaOps(DEVICE, torch.float16)
    with ops.kernels.checking():
        assert ops.kernels.swiglu(ops.place(torch.tensor([[400, 1, 400, 1]]))).isinf().any()
    assert max(ops.kernels.errors.values()) < 0.01


@pytest.mark.parametrize(("wrong_rows", "passes"), [(1, True), (2, False)])
def test_a_check_of_sampling_allows_for_one_draw_on_an_edge(wrong_rows, passes):
    tokens = torch.tensor([5, 6, 7, 8], dtype=torch.int32)
    trial = Trial({"logits": tokens})
    trial.run(lambda logits: logits + 900 * (torch.arange(4) < wrong_rows))
    assert (trial.compare(lambda logits: logits)[1] == 0) == passes


def test_a_check_adds_only_once_and_tries_each_option():
    ops = CudaOps(DEVICE)
    x, y = random(ops, 2, 3, 8)
    expected = REFERENCE.kernels.rms_norm(x, x[0], 1e-6, y.clone(), 2)
    with ops.kernels.checking():
        ops.kernels.rms_norm(x, weight=x[0], eps=1e-6)
        ops.kernels.rms_norm(x, x[0], 1e-6, y, 2)
    assert_close(y, expected)
    assert len(ops.kernels.errors) == 2


@pytest.mark.parametrize("fault", [None, "fla-core"])
def test_a_check_moves_a_state_on_once_and_drops_what_gets_it_wrong(monkeypatch, caplog, fault):
    def forgetful(*given, **options):
        out, states = chunked_rule(*given, **options)
        return out, states * 0.5

    torch.manual_seed(0)  # Some weights forget so fast that the fault would pass the check.
    ops = CudaOps(DEVICE)
    monkeypatch.setattr(delta, "MIN_CHUNKED_TOKENS", 2)
    ops.kernels.chunked_rule = forgetful if fault == "fla-core" else chunked_rule
    weights, specs, width = recurrent_layer(ops, 1, 1, 4, 4)
    ours, theirs = (unwritten_cache(each, specs, 1)[2] for each in (ops, REFERENCE))
    for batch in steps([(4,), (4,), (1,), (1,)], repeat(torch.zeros(1, 2))):
        x, gates = random(ops, len(batch.positions), width), random(ops, len(batch.positions), 2)
        with ops.kernels.checking():
            out = ops.kernels.delta(x, gates, ours, batch, weights)
        assert_close(out, REFERENCE.kernels.delta(x, gates, theirs, batch, weights))
    assert ("fla-core is off" in caplog.text) == (ops.kernels.chunked_rule is None) == bool(fault)
    assert len(ops.kernels.errors) == 2


def test_our_delta_kernel_failing_after_fla_core_stops_the_start_up(monkeypatch, caplog):
    ops = CudaOps(DEVICE)
    ops.kernels.chunked_rule = chunked_rule
    monkeypatch.setattr(delta, "MIN_CHUNKED_TOKENS", 2)
    monkeypatch.setattr(delta_kernels, "gate", None)
    weights, specs, width = recurrent_layer(ops, 1, 1, 4, 4)
    cache = unwritten_cache(ops, specs, 1)[2]
    [batch] = steps([(4,)], repeat(torch.zeros(1, 2)))
    with pytest.raises(StartupError, match="for delta"), ops.kernels.checking():
        ops.kernels.delta(random(ops, 4, width), random(ops, 4, 2), cache, batch, weights)
    assert "fla-core is off" in caplog.text
    assert ops.kernels.chunked_rule is None and not ops.kernels.errors


def test_the_kernels_compile_for_each_gpu_within_its_shared_memory(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.ops.cuda.targets"],
        env=variables | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    tiled = ["attend", "grouped_matmul", "quantised_matmul"]
    others = ["rms_norm", "swiglu", "multiply", "rotate", "rotate_and_store", "merge", "route"]
    others += [
        "sum_parts",
        "convolve",
        "gather_states",
        "recur",
        "gate",
        "adjust",
        "find_floor",
        "weigh",
        "draw",
        "dequantise",
        "quantise",
    ]
    expected = {f"{name}:{sm}" for name in tiled for sm in (80, 89, 90, 100)}
    assert set(done.stdout.split()) == expected | {f"{name}:90" for name in others}

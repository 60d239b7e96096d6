"""What only a GPU can show. The kernels' own tests also run there, under the same marker."""

import copy
import warnings

import pytest
import torch
from backends import relative_error, results
from faults import Flip
from micro_batches import cached_rows, completions
from models import (
    build,
    checkpointed,
    gradient_error,
    grouped,
    mixer_oracle,
    oracle_forward,
    pair,
    replaying_all,
    step_error,
    token_losses,
    tokens,
)
from tiny import tiny
from torch.nn.attention import SDPBackend, sdpa_kernel

import centrifuge
from centrifuge._runtime.proofs import timings, verdicts
from centrifuge._training.ops import candidates, libraries, reference, spans_merged
from centrifuge._training.ops.attention_checks import FLEX, MERGED, TREE, AttentionVariant
from centrifuge.kernels import _tuning
from centrifuge.nn import BOF4Linear
from centrifuge.ops import filtered_attention, shared_attention

pytestmark = pytest.mark.gpu


def check_attention(device, kv_heads=2, **masks):
    with torch.device(device):
        *inputs, dout = (torch.randn(2, heads, 1500, 64).bfloat16() for heads in (8, kv_heads, kv_heads, 8))
        keep = torch.rand(2, 1500) < 0.5
    got = results(filtered_attention, inputs, dout, keep, **masks)
    want = results(reference.filtered_attention, [x.double() for x in inputs], dout, keep, **masks)
    assert max(map(relative_error, got, want)) < 1e-2
    assert all(map(torch.equal, got[1:], results(filtered_attention, inputs, dout, keep, **masks)[1:]))  # no race


@pytest.mark.parametrize("name", ["cuDNN", "PyTorch flash", "flash-attn", None])
def test_each_forward_feeds_the_triton_backward(name, spy, monkeypatch):
    from centrifuge.kernels.training import _attention

    if name == "flash-attn":
        pytest.importorskip("flash_attn")
    else:
        monkeypatch.setattr(libraries, "_flash_attn", lambda: None)
    library, backward = spy(libraries, "forward"), spy(_attention, "backward")
    with sdpa_kernel(
        {"cuDNN": SDPBackend.CUDNN_ATTENTION, None: SDPBackend.MATH}.get(name, SDPBackend.FLASH_ATTENTION)
    ):
        check_attention("cuda")
    assert [call[0] for call in library] == ([name] * 2 if name else [])
    assert len(backward) == 2


@pytest.mark.parametrize("kv_heads", [2, 8])
def test_documents_keep_the_librarys_forward(kv_heads, spy):
    position, library = torch.arange(1500, device="cuda").expand(2, -1), spy(spans_merged, "forward")
    check_attention("cuda", kv_heads, documents=position // 600)
    assert [len(call[0]) for call in library][-2:] == [3000] * 2


@pytest.mark.parametrize("merged", [False, True])
def test_a_tree_by_either_kind_of_kernel(merged, spy):
    position, library = torch.arange(700, device="cuda"), spy(spans_merged, "backward")
    index = torch.stack([torch.where(position < 500, position, position + 200 * i) for i in range(4)])
    dout, *inputs = (torch.randn(1300, heads, 64, device="cuda").bfloat16() for heads in (8, 8, 2, 2))
    with _tuning.trying(index.device, {"attention.merged": merged}):
        got = results(shared_attention, inputs, dout, index)
    want = results(reference.shared_attention, [x.double() for x in inputs], dout, index)
    assert max(map(relative_error, got, want)) < 2e-2
    assert len(library) == merged


def test_every_candidate_for_a_tree_is_right_and_is_timed(new_run):
    device, variant = torch.device("cuda", 0), AttentionVariant(torch.bfloat16, 2, 1, 64)
    names = candidates.usual_order(TREE, device, variant)
    assert {"triton", MERGED, FLEX} <= set(names)
    assert [verdicts.of(name, device, variant).failure for name in names] == [None] * len(names)
    seconds = timings.renew(names, TREE, device, variant)
    print(seconds)
    assert list(seconds) == names


def test_a_first_use_moves_no_generator_and_a_second_can_be_captured(new_run):
    layer, x = BOF4Linear(256, 64, device="cuda", dtype=torch.bfloat16), torch.ones(1, 256, device="cuda").bfloat16()
    before = torch.cuda.get_rng_state()
    with torch.no_grad():
        want = layer(x)
        assert verdicts._known
        assert torch.equal(before, torch.cuda.get_rng_state())
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = layer(x)
    graph.replay()
    assert torch.equal(got, want)


def test_fp32_attention_follows_pytorchs_tf32_setting(monkeypatch):
    q, keep = torch.randn(1, 2, 300, 64, device="cuda"), torch.rand(1, 300, device="cuda") < 0.5
    want, errors = results(reference.filtered_attention, [q.double()] * 3, q, keep), []
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors.append(max(map(relative_error, results(filtered_attention, [q] * 3, q, keep), want)))
    assert errors[0] < 3e-5 < errors[1] < 2e-2


def test_steps_of_new_lengths_compile_nothing(monkeypatch):
    import triton

    model, compiled = pair(head_dim=64)[0].cuda().bfloat16(), []
    for seq in (100, 256, 17, 128, 33, 64, 255, 129, 16, 200, 48):
        ids = tokens(2, seq).cuda()
        real = torch.arange(seq, device="cuda") < torch.tensor([[seq], [seq - 3]], device="cuda")
        model(ids, attention_mask=real, labels=ids.masked_fill(~real, -100)).loss.backward()
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **what: compiled.append(what["repr"]))
    assert compiled == []


def test_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on the default stream would overtake its inputs
        check_attention("cuda")


def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_attention("cuda:1")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_fp32_models(family):
    model, stock = (each.cuda() for each in pair(family))
    assert step_error(model, stock, tokens().cuda(), input_ids=tokens().cuda()) < 1e-4


@pytest.mark.parametrize("autocast", [False, True])
def test_a_bf16_model(autocast):
    model, stock = (each.cuda() for each in pair(head_dim=64))
    ids = tokens(4, 250).cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        loss = (model if autocast else model.bfloat16())(ids, labels=ids).loss
    loss.backward()
    step = centrifuge.last_step(model)
    (token_losses(oracle_forward(stock, step.keep, input_ids=ids).logits, ids) * step.weight).sum().backward()
    assert gradient_error(model, stock) < 6e-2


@pytest.mark.parametrize("case", ["plain", "padded", "packed"])
def test_a_model_loaded_with_flash_attention_2(case, spy):
    from centrifuge.kernels.training import _attention

    pytest.importorskip("flash_attn")
    stock, ids = build(head_dim=64).cuda(), tokens(1, 200).cuda()
    model = build(head_dim=64, attn_implementation="flash_attention_2").cuda().bfloat16()
    position = torch.arange(200, device="cuda")[None]
    inputs = {"padded": {"attention_mask": (position < 150).long()}, "packed": {"position_ids": position % 70}}
    inputs = inputs.get(case, {}) | {"input_ids": ids}
    labels, backward = ids.masked_fill(position >= 150, -100), spy(_attention, "backward")
    dense = model(**inputs, labels=labels, use_cache=False).loss.item()
    loss = centrifuge.patch(model, 0.5)(**inputs, labels=labels).loss
    loss.backward()
    step = centrifuge.last_step(model)
    (token_losses(oracle_forward(stock, step.keep, **inputs).logits, labels) * step.weight).sum().backward()
    assert loss.item() == pytest.approx(dense, rel=1e-2)
    assert [len(call[0]) for call in backward] == [step.rows["computed"]] * 2
    assert gradient_error(model, stock) < 6e-2


@pytest.mark.parametrize("select", ["sample", "random", "entropy"])
def test_checkpointing_and_the_fused_head(select, spy):
    from centrifuge.kernels.training import _logits

    model, stock = (each.cuda() for each in pair(patch={"select": select, "fused_head": True}))
    checkpointed(model)
    head = spy(_logits, "gradient")
    assert step_error(model, stock, tokens().cuda(), input_ids=tokens().cuda()) < 1e-4
    assert [len(call[0]) for call in head] == [(centrifuge.last_step(model).weight != 0).sum()]


@pytest.mark.parametrize("drop", [0, 0.5])
def test_a_bf16_step_with_padding_and_copies(drop):
    (model, stock), inputs = (m.cuda() for m in pair(head_dim=64)), {k: x.cuda() for k, x in grouped().items()}
    assert step_error(centrifuge.patch(model.bfloat16(), drop), stock, **inputs) < 6e-2
    assert centrifuge.last_step(model).rows["shared"] == 106


@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_prefix_that_is_cached_across_micro_batches(replays, autocast):
    model, stock = (x.cuda() for x in pair(patch={"drop": replaying_all() if replays else 0}, head_dim=64))
    batches = [{name: x.cuda() for name, x in batch.items()} for batch in completions(4, 150, 230)]

    def loss(model, batch):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return model(**batch, use_cache=False).loss

    assert cached_rows(checkpointed(model), stock, batches, loss, 6e-2 if autocast else 1e-4) == [0, 150, 150, 0]


@pytest.mark.parametrize("has_copies", [False, True])
def test_waits_for_the_device_do_not_grow_with_depth(has_copies):
    def waits(layers):
        model = pair(num_hidden_layers=layers, head_dim=64)[0].cuda().bfloat16()
        ids = (grouped()["input_ids"] if has_copies else tokens()).cuda()
        for mode in ("default", "warn"):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode(mode)
                try:
                    model(ids, labels=ids).loss.backward()
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert 0 < waits(1) == waits(4)


def test_a_step_with_a_cached_prefix_waits_at_most_16_times():
    model = centrifuge.patch(checkpointed(build("phi3", head_dim=64)).cuda().bfloat16())
    batches = [{name: x.cuda() for name, x in batch.items()} for batch in completions()]
    for mode in ("default", "default", "warn"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(mode)
            try:
                for batch in centrifuge.whole_step(batches, model):
                    model(**batch, use_cache=False).loss.backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    ours = [x for x in caught if x.filename.startswith(centrifuge.__path__[0]) and "synchronizing" in str(x.message)]
    assert 0 < len(ours) <= 16


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3n_text"])
def test_layers_that_run_in_parts(kind):
    stock = tiny(kind).cuda()
    inputs = {name: x.cuda() for name, x in grouped().items()}
    assert mixer_oracle(centrifuge.patch(copy.deepcopy(stock), 0.5), stock, **inputs) < 5e-3


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_recomputed_layer_has_the_same_bits(family):
    model = centrifuge.patch(checkpointed(build(family).cuda().bfloat16()), check_recomputation=True)
    optimizer, flip = torch.optim.SGD(model.parameters(), 1e-3), Flip(model.model.layers[1].self_attn.o_proj)
    batch, flip.bit = {name: x.cuda() for name, x in grouped().items()}, 13
    for _ in range(4):
        model(**batch, use_cache=False).loss.backward()
        optimizer.step()
    loss, flip.countdown = model(**batch, use_cache=False).loss, 1
    loss.backward()
    with pytest.raises(RuntimeError, match=r"cuda:0, model\.layers\.1"):
        optimizer.step()

"""A check for each private name of PyTorch's."""

import copy
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from backends import Ops
from private_checks import checks
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from centrifuge._runtime import private


@checks("pytree")
def _():
    leaves, structure = private.pytree.tree_flatten(([1], {"a": 2}))
    assert structure.unflatten(leaves) == private.pytree.tree_map_only(int, abs, ([-1], {"a": 2}))


@checks("TorchDispatchMode outside_dispatch_modes UNSAFE_VIEW schema_of")
def _():
    assert issubclass(Ops, private.TorchDispatchMode)
    x = torch.ones(2, 3, 3)
    with Ops() as ops:
        (x @ x[0]).double()
        with private.outside_dispatch_modes():
            x.sin()
    assert private.UNSAFE_VIEW.default in ops.calls
    assert torch.ops.aten.sin.default not in ops.calls
    assert private.schema_of(torch.ops.aten.add_.Tensor).arguments[0].alias_info.is_write


@checks("any_autocast")
def _():
    assert not private.any_autocast()
    with torch.autocast("cpu"):
        assert private.any_autocast()


@checks("backward_pass gradient_hooks")
def _():
    x, passes = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: passes.append(private.backward_pass()))
    for _ in range(2):
        x.backward()
    private.gradient_hooks(x).clear()
    x.backward()
    assert (len({*passes, -1}), private.backward_pass()) == (3, -1)


@checks("next_node_number node_number function_of")
def _():
    class Own(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())

    number, x = private.next_node_number(), torch.ones(1, requires_grad=True)
    nodes = [(y.grad_fn, y) for y in (x.sin(), Own.apply(x))]
    assert [(private.node_number(n) - number, private.function_of(n)) for n, _ in nodes] == [(0, None), (1, Own)]


@checks("version_of base_of")
def _():
    x = torch.ones(2)
    assert (private.version_of(x), private.version_of(x.add_(1)), private.base_of(x)) == (0, 1, None)
    assert private.base_of(x[:1]) is x


@checks("is_traced")
def _():
    seen = [private.is_traced()]
    for context in (Ops, forward_ad.dual_level):
        with context():
            seen.append(private.is_traced())
    torch.vmap(lambda x: seen.append(private.is_traced()) or x)(torch.ones(1))
    assert seen == [False, True, True, True]


@checks("raw_stream")
def _():
    assert "def _cuda_getCurrentRawStream(" in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    assert not torch.cuda.is_available() or private.raw_stream(0) == torch.cuda.current_stream(0).cuda_stream


@checks("ParameterView")
def _():
    class View(private.ParameterView):
        __torch_dispatch__ = classmethod(lambda cls, func, *_: torch.ones(2))

    view = View(torch.empty(2, device="meta"), torch.device("cpu"))
    assert isinstance(view, nn.Parameter)
    assert type(view + 1) is torch.Tensor
    assert getattr(view, private.INITIALIZED)


@checks("assert_async")
def _():
    private.assert_async(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="seen"):
        private.assert_async(torch.tensor(False), "seen")


@checks("grouped_mm GROUPED_MM")
def _():
    x, w = torch.randn(8, 8), torch.randn(2, 8, 8)
    with Ops() as ops:
        got = private.grouped_mm(x, w, offs=torch.tensor([4, 8], dtype=torch.int32))
    torch.testing.assert_close(got, torch.cat((x[:4] @ w[0], x[4:] @ w[1])))
    assert private.GROUPED_MM.default in ops.calls


@checks("sdpa_choice cpu_attention cpu_attention_backward")
def _():
    x = torch.randn(1, 1, 5, 8)
    choice = private.sdpa_choice(x, x, x, is_causal=True, scale=1.0, enable_gqa=True)
    assert choice == torch.nn.attention.SDPBackend.FLASH_ATTENTION.value
    out, lse = private.cpu_attention(x, x, x, 0.0, True, scale=1.0)
    torch.testing.assert_close(out, F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=1.0))
    torch.testing.assert_close(lse[..., -1], (x @ x.mT).logsumexp(-1)[..., -1])
    q = x.clone().requires_grad_()
    (want,) = torch.autograd.grad(F.scaled_dot_product_attention(q, x, x, is_causal=True, scale=1.0), q, x)
    torch.testing.assert_close(private.cpu_attention_backward(x, x, x, x, out, lse, 0.0, True, scale=1.0)[0], want)


def takes(op, arguments):
    """The GPU's kernels get these by position, and return the output and then its log-sum-exp."""
    schema = getattr(torch.ops.aten, op.__name__).default._schema
    assert " ".join(x.name for x in schema.arguments).startswith(f"query key value {arguments}")
    assert re.search("logsumexp", schema.returns[1].name)


RUNS = "cum_seq_q cum_seq_k max_q max_k"
checks("cudnn_attention")(lambda: takes(private.cudnn_attention, "attn_bias compute_log_sumexp dropout_p is_causal"))
checks("flash_attention")(lambda: takes(private.flash_attention, "dropout_p is_causal"))
checks("flash_by_runs")(lambda: takes(private.flash_by_runs, f"{RUNS} dropout_p is_causal"))


@checks("ALL_REDUCE ALL_GATHER op_name wait_for")
def _():
    from torch.distributed import _functional_collectives

    for name in (private.ALL_REDUCE, private.ALL_GATHER):
        assert private.op_name(getattr(torch.ops._c10d_functional, name.partition("::")[2])) == name
        assert f"torch.ops.{name.replace('::', '.')}(" in inspect.getsource(_functional_collectives)
    assert private.wait_for(torch.ones(1)) == 1


@checks("load_collectives all_to_all all_gather reduce_scatter")
def _():
    """tests/training/layers/ranks_sequence.py runs them."""
    private.load_collectives()
    for name in ("all_to_all_single", "all_gather_into_tensor", "reduce_scatter_tensor", "wait_tensor"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"_c10d_functional::{name}", "Autograd")


@checks("children_of parameters_of modules_of")
def _():
    model = nn.Sequential(norm := nn.BatchNorm1d(2), nn.Sequential(norm))
    assert private.children_of(model) == dict(model.named_children())
    assert private.parameters_of(norm) == dict(norm.named_parameters())
    assert private.modules_of(model) == list(model.modules())


@checks("has_backward_hooks has_own_forward_hooks have_hooks move_hooks")
def _():
    for kind in ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"):
        old, new = nn.Identity(), nn.Identity()
        assert not private.have_hooks([new])
        with getattr(nn.modules.module, f"register_module_{kind}")(print):
            assert (private.have_hooks([new]), private.has_backward_hooks(new)) == (True, "backward" in kind)
        getattr(old, f"register_{kind}")(print)
        private.move_hooks(old, new)
        found = private.have_hooks([new]), private.has_backward_hooks(new), private.has_own_forward_hooks(new)
        assert found == (True, "backward" in kind, "forward" in kind)


@checks("flash_backward")
def _():
    names = " ".join(x.name for x in private.flash_backward.default._schema.arguments)
    assert names.startswith(f"grad_out query key value out logsumexp {RUNS} dropout_p is_causal rng_state unused")


@checks("_HOOKS hooks_of drop_hooks")
def _():
    module = nn.Identity()
    for kind in ("forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"):
        getattr(module, f"register_{kind}")(print)
    with nn.modules.module.register_module_forward_hook(repr):
        assert private.hooks_of(module) == [print, print, repr, print, print]
    put_back = private.drop_hooks(module, lambda hook: hook is print)
    assert not private.has_own_forward_hooks(module)
    put_back()
    assert private.hooks_of(module) == [print] * 4


@checks("CALL call_with_hooks")
def _():
    module = nn.Identity()
    module.register_forward_hook(lambda *given: given[2] + 1)
    module.compile()
    assert private.CALL in vars(module)
    vars(module)[private.CALL] = lambda x: 10 * private.call_with_hooks(module, x)
    assert (module(1), copy.deepcopy(module)(1)) == (20, 2)


@checks("without_subclasses without_memory")
def _():
    class Closed(torch.Tensor):
        __torch_function__ = __torch_dispatch__ = classmethod(lambda *_: "closed")

    x = private.without_memory(Closed, (2, 3), dtype=torch.half, device="cpu")
    assert x.shape == "closed"
    with private.without_subclasses():
        assert (x.shape, x.dtype) == ((2, 3), torch.half)


@checks("set_compiler")
def _():
    @torch.compiler.disable(recursive=False)
    def peek():
        private.set_compiler(found := private.set_compiler(None))
        return found is not None

    assert (peek(), torch.compile(lambda x: (x + 1, peek()), backend="eager")(torch.ones(1))[1]) == (False, True)


@checks("after_backward")
def _():
    x, seen = torch.ones(1, requires_grad=True), []
    (y := x * 2).register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


@checks("Convertible")
def _():
    module, seen = private.Convertible(), []
    module._converting = lambda fn: seen.append(fn(torch.ones(1)).dtype)
    nn.Sequential(module).half()
    assert seen == [torch.float16]


@checks("loaded checkpoint_wrapper")
def _():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrapper = checkpoint_wrapper(nn.Identity())
    wrapper.checkpoint_fn = lambda *_: "ours"
    assert isinstance(wrapper, private.checkpoint_wrapper())
    assert (wrapper(1), private.loaded("absent", "Name")) == ("ours", ())


@checks("is_compiled_wrapper is_replica")
def _():
    plain = nn.Linear(1, 1)
    assert [private.is_compiled_wrapper(m) for m in (plain, torch.compile(plain, backend="eager"))] == [False, True]
    assert [private.is_replica(m) for m in (plain, plain._replicate_for_data_parallel())] == [False, True]


@checks("is_flattened")
def _():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    _set_fsdp_flattened(flat := torch.ones(2))
    assert list(map(private.is_flattened, (flat, flat[:1], flat.clone(), None))) == [True, True, False, False]


@checks("output_shape embedded_indices")
def _():
    weight, indices = torch.ones(5, 3, requires_grad=True), torch.tensor([[1, 4]])
    node = F.embedding(indices, weight).grad_fn
    assert private.output_shape(node, 0) == (1, 2, 3)
    assert torch.equal(private.embedded_indices(node), indices)
    with torch.autograd.graph.save_on_cpu():
        assert private.embedded_indices(F.embedding(indices, weight).grad_fn) is None


@checks("parameter_hooks accumulator_hooks")
def _():
    p = nn.Parameter(torch.ones(1))
    node = torch.autograd.graph.get_gradient_edge(p).node
    assert private.parameter_hooks(p) == private.accumulator_hooks(p) == []
    p.register_hook(abs)
    p.register_post_accumulate_grad_hook(id)
    node.register_prehook(len)
    node.register_hook(max)
    tables = private.parameter_hooks(p) + private.accumulator_hooks(p)
    assert [list(table.values()) for table in tables] == [[abs], [id], [len], [max]]


@checks("fsdp1 flat_parameter")
def _():
    from torch.distributed.fsdp import FullyShardedDataParallel, _flat_param

    assert private.fsdp1() is FullyShardedDataParallel
    assert "self._handle" in inspect.getsource(FullyShardedDataParallel)
    assert "tensor" in inspect.signature(_flat_param.FlatParamHandle._get_unflat_views_aligned).parameters
    assert "self._get_unflat_views = " in inspect.getsource(_flat_param.FlatParamHandle)
    assert "_fqns" in _flat_param.FlatParameter.__annotations__


@checks("accumulates_into_leaves")
def _():
    x, seen = torch.ones((), requires_grad=True), []
    (y := x * 2).register_hook(lambda _: seen.append(private.accumulates_into_leaves()))
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x)
    assert seen == [True, False]


@checks("will_run")
def _():
    x, seen = torch.ones((), requires_grad=True), []
    y, z = x.sin(), x.cos()
    x.register_hook(lambda _: seen.extend(private.will_run(each.grad_fn) for each in (y, z)))
    (y * 2).backward()
    assert seen == [True, False]


@checks("no_torch_function")
def _():
    assert (
        type(
            torch.ones(1).as_subclass(type("T", (torch.Tensor,), {"__torch_function__": private.no_torch_function})) + 1
        )
        is torch.Tensor
    )


@checks("vary_length")
def _():
    private.vary_length(x := torch.ones(3, 2))
    assert x._dynamo_weak_dynamic_indices == {0}


@checks("selective_checkpoint with_mode")
def _():
    seen = []
    saving, _ = torch.utils.checkpoint.create_selective_checkpoint_contexts(lambda _, op, *__: seen.append(op) or False)
    x = torch.ones(1)
    with saving:
        assert private.selective_checkpoint() is saving
        with private.with_mode(saving, False):
            assert private.selective_checkpoint() is None
            x.sin()
            with private.with_mode(saving, True):
                x.cos()
        x.exp()
    assert seen == [torch.ops.aten.cos.default, torch.ops.aten.exp.default]


@checks("mark_static")
def _():
    private.mark_static(x := torch.ones(1))
    assert x._dynamo_static_input_type


@checks("saving_hook saving_hooks")
def _():
    seen = []
    assert private.saving_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, print):
        x = torch.ones(1, requires_grad=True)
        torch.utils.checkpoint.checkpoint(lambda _: seen.append(private.saving_hook()), x, use_reentrant=False)
        assert private.saving_hook() is torch.clone
        assert private.saving_hooks() == (torch.clone, print)
    assert seen[0] not in (None, torch.clone)


@checks("without_torch_function")
def _():
    class Closed(TorchFunctionMode):
        def __torch_function__(self, *_):
            return "closed"

    with Closed():
        with private.without_torch_function():
            assert isinstance(torch.ones(1), torch.Tensor)
        assert torch.ones(1) == "closed"


@checks("with_hooks without_hooks")
def _():
    bare, hooked = nn.Identity(), nn.Identity()
    for kind in ("forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"):
        getattr(hooked, f"register_{kind}")(print)
    hooked.register_forward_hook(repr)
    assert private.with_hooks([bare, hooked]) == [hooked]
    with nn.modules.module.register_module_forward_hook(print):
        with private.without_hooks([bare, hooked], lambda hook: hook is print):
            assert (private.hooks_of(bare), private.hooks_of(hooked)) == ([], [repr])
        assert len(private.hooks_of(hooked)) == 6

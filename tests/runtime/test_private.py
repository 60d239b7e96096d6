"""Each private name of another library still means what `centrifuge._runtime.private` takes it for."""

import ast
import contextlib
import copy
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from backends import Ops
from models import build, checkpointed, is_before, tokens
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from centrifuge._runtime import private

SOURCE = Path(private.__file__)
CHECKS = {}


def checks(names):
    return lambda check: CHECKS.update(dict.fromkeys(names.split(), check))


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", CHECKS)


def test_private(name):
    CHECKS[name]()


def defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for x in ast.walk(node):
                if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store):
                    yield x.id
                elif isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store) and ast.unparse(x.value) == "self":
                    yield x.attr


def test_every_name_has_a_check():
    assert set(defined(ast.parse(SOURCE.read_text()).body)) == CHECKS.keys()


def foreign_names(trees):
    own = {"_fields", "_replace", "_asdict", *(name for tree in trees for name in defined(ast.walk(tree)))}
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Attribute(attr=name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                if re.match(r"_[^_]|(currentframe|f_back|co_names)$", name) and name not in own:
                    yield name
            case ast.Import() | ast.ImportFrom():
                text = re.sub(r" as \w+", "", ast.unparse(node))
                if not text.startswith("from centrifuge"):
                    yield from re.findall(r"\b(?:_[^_]\w*|mock\b)", text)


def test_no_other_module_uses_one():
    planted = "from torch.utils import _pytree; from unittest import mock; x._version; getattr(x, '_base')"
    assert set(foreign_names([ast.parse(planted)])) == {"_pytree", "mock", "_version", "_base"}
    package = SOURCE.parents[1]
    paths = {*package.rglob("*.py"), *(package / "kernels").rglob("*.py")} - {SOURCE}
    assert sorted(foreign_names([ast.parse(path.read_text()) for path in paths])) == []


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        *(("torch.nn:Linear", f"_{verb}_state_dict") for verb in ("save_to", "load_from")),
        ("transformers.quantizers.base:HfQuantizer", "_dequantize"),
        *(
            ("transformers.quantizers.base:HfQuantizer", f"_process_model_{x}_weight_loading")
            for x in ("before", "after")
        ),
    ],
)
def test_the_documented_hooks_that_we_override(owner, method):
    assert f"self.{method}(" in inspect.getsource(
        inspect.getmodule(getattr(pkgutil.resolve_name(owner), method))
    ).replace("module.", "self.")


@checks("pytree")
def _():
    leaves, structure = private.pytree.tree_flatten(([1], {"a": 2}))
    assert structure.unflatten(leaves) == private.pytree.tree_map_only(int, abs, ([-1], {"a": 2}))


@checks("TorchDispatchMode outside_dispatch_modes TO_COPY UNSAFE_VIEW schema_of")
def _():
    assert issubclass(Ops, private.TorchDispatchMode)
    x = torch.ones(2, 3, 3)
    with Ops() as ops:
        (x @ x[0]).double()
        with private.outside_dispatch_modes():
            x.sin()
    assert {private.TO_COPY.default, private.UNSAFE_VIEW.default} <= ops.calls.keys()
    assert torch.ops.aten.sin.default not in ops.calls
    assert private.schema_of(torch.ops.aten.add_.Tensor).arguments[0].alias_info.is_write


@checks("any_autocast")
def _():
    assert not private.any_autocast()
    with torch.autocast("cpu"):
        assert private.any_autocast()


@checks("set_grad_enabled")
def _():
    class Seeing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    seen = set()
    with Seeing(), torch.no_grad():
        pass
    assert seen == {private.set_grad_enabled}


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


@checks("children_of buffers_of parameters_of modules_of")
def _():
    model = nn.Sequential(norm := nn.BatchNorm1d(2), nn.Sequential(norm))
    assert private.children_of(model) == dict(model.named_children())
    assert private.buffers_of(norm) == dict(norm.named_buffers())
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


@checks("ZERO_GATHERS")
def _():
    """`make test-frameworks` trains a model that needs it."""
    zero = pytest.importorskip("deepspeed.runtime.zero.partition_parameters")
    zero.register_external_parameter(module := nn.Identity(), p := nn.Parameter(torch.ones(1)))
    assert [*vars(module)[private.ZERO_GATHERS].values()] == [p]


@checks("is_flattened")
def _():
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened

    _set_fsdp_flattened(flat := torch.ones(2))
    assert list(map(private.is_flattened, (flat, flat[:1], flat.clone(), None))) == [True, True, False, False]


@checks("attention_name name_attention takes_our_attention")
def _():
    model = build()
    assert (private.takes_our_attention(model), private.takes_our_attention(build("bloom"))) == (True, False)
    private.name_attention(model.config, "absent")
    assert private.attention_name(model.config) == "absent"
    with pytest.raises((KeyError, ValueError), match="absent"):
        model(tokens())


@checks("OWN_LOSS INITIALIZED")
def _():
    model = build()
    model.loss_function = print
    assert vars(model)[private.OWN_LOSS] is print
    assert getattr(model.lm_head, private.INITIALIZED)


@checks("output_collector")
def _():
    model, seen = build("mixtral"), []
    model.model.norm.register_forward_hook(lambda *_: seen.extend(private.output_collector().get()["router_logits"]))
    model(tokens(), output_router_logits=True)
    assert len(seen) == 2


@checks("CHECKPOINT checkpoint_function")
def _():
    model = build()
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    for offload in (False,) if is_before("5.17") else (False, True):
        enable(offload=True) if offload else enable()
        function, offloads = private.checkpoint_function(model.model.layers[0], None)
        assert (function.func is torch.utils.checkpoint.checkpoint, offloads) == (not offload, offload)


@checks("calls_attention")
def _():
    found = {name for name, module in build().model.layers[0].named_modules() if private.calls_attention(type(module))}
    assert found == {"self_attn"}


@checks("kept_in_fp32")
def _():
    assert "e_score_correction_bias" in private.kept_in_fp32(build("deepseek_v3"))
    assert "input_layernorm" in private.kept_in_fp32(build("gpt_oss"))


@checks("expect_keys")
def _():
    model, report = build(), SimpleNamespace(missing_keys=set(), unexpected_keys={"ours", "other"})
    private.expect_keys(model, ["^ours$"])
    model._adjust_missing_and_unexpected_keys(report)
    assert report.unexpected_keys == {"other"}


@checks("save_under_own_names")
def _():
    from transformers.core_model_loading import revert_weight_conversion

    model = build("mixtral")
    assert revert_weight_conversion(model, model.state_dict()).keys() != model.state_dict().keys()
    private.save_under_own_names(model)
    assert revert_weight_conversion(model, model.state_dict()).keys() == model.state_dict().keys()
    private.save_under_own_names(model, False)
    assert revert_weight_conversion(model, model.state_dict()).keys() != model.state_dict().keys()


@checks("server_building")
def _():
    from centrifuge.cli._serve.command import missing

    if reason := missing():
        pytest.skip(reason)
    from transformers.cli.serve import Serve
    from transformers.cli.serving import server

    assert "from .serving.server import build_server" in inspect.getsource(Serve.run)
    with private.server_building(print):
        assert server.build_server is print


@checks("device_hook parallelism")
def _():
    from accelerate.hooks import ModelHook, add_hook_to_module
    from accelerate.state import AcceleratorState

    hook = ModelHook()
    assert private.device_hook(add_hook_to_module(nn.Identity(), hook)) is hook
    source = inspect.getsource(AcceleratorState.__init__)
    assert "self.__dict__ = self._shared_state" in source
    assert "self.parallelism_config = " in source
    assert private.parallelism(AcceleratorState) is None


@checks("has_generations generation generation_state TRL_PREPARE TRL_SCORE TRL_GENERATE")
def _():
    trl = pytest.importorskip("trl")
    for trainer in (trl.GRPOTrainer, trl.RLOOTrainer):
        source = inspect.getsource(getattr(trainer, private.TRL_PREPARE))
        assert "self._buffered_inputs[self._step % " in source
        assert "generate_every = self.args.steps_per_generation * self.num_iterations" in source
        names = inspect.signature(getattr(trainer, private.TRL_SCORE)).parameters
        assert {"model", "input_ids", "attention_mask", "batch_size"} <= names.keys()
        assert f"self.{private.TRL_GENERATE}(" in source
        loss = inspect.getsource(trainer._compute_loss)  # which reads the old log-probabilities after its own pass
        assert loss.index(private.TRL_SCORE) < re.search(r'inputs(.get\(|\[)"old_(per_token_)?logps"', loss).start()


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


@checks("is_checkpointed_since inside_checkpoint")
def _():
    def outer(call):
        return call()

    def ask():
        return private.is_checkpointed_since(outer)

    def checkpointing(call):
        return torch.utils.checkpoint.checkpoint(call, use_reentrant=False)

    assert (outer(lambda: checkpointing(ask)), checkpointing(lambda: outer(ask))) == (True, False)
    model, calls = checkpointed(build()), []
    layer = model.model.layers[0]
    layer.register_forward_pre_hook(lambda *_: calls.append("hook"))
    inside = private.inside_checkpoint(layer, lambda code, *args: calls.append("code") or code(*args))
    with inside or contextlib.nullcontext():
        loss = model(tokens(), labels=tokens(), use_cache=False).loss
    loss.backward()
    assert calls == (["hook", "code", "code"] if inside else ["hook", "hook"])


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


@checks("resumed_from")
def _():
    from transformers import Trainer

    assert private.resumed_from() is None
    assert "resume_from_checkpoint = get_last_checkpoint(" in inspect.getsource(Trainer.train)


@checks("calls_forward_directly")
def _():
    stock = inspect.unwrap(pytest.importorskip("peft.tuners.tuners_utils").BaseTuner.forward)
    assert private.calls_forward_directly(stock) == ("self.model.forward(" in inspect.getsource(stock))


@checks("callers")
def _():
    from transformers import Trainer

    peft, model, seen = pytest.importorskip("peft"), build(), []
    model.register_forward_pre_hook(lambda *_: seen.extend(private.callers()))
    adapted = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    adapted(tokens())
    assert seen[0] is adapted
    assert "self.compute_loss(" in inspect.getsource(Trainer.training_step)


@checks("DEVICE_HOOK_NAMES adopt_device_hook")
def _():
    from accelerate.hooks import ModelHook, add_hook_to_module

    plain, hook = nn.Identity(), ModelHook()
    assert vars(add_hook_to_module(nn.Identity(), hook)).keys() - vars(plain).keys() == {*private.DEVICE_HOOK_NAMES}
    hook.init_hook, hook.post_forward = pytest.fail, lambda _, y: y + 1
    private.adopt_device_hook(plain, hook)
    assert plain(torch.zeros(())) == 1


@checks("after_projection name_experts")
def _():
    experts = build("gpt_oss").model.layers[0].mlp.experts
    x, one = torch.randn(1, 64), torch.ones(1, 1)
    inner = private.after_projection(experts, x @ experts.gate_up_proj[1], None)
    private.name_experts(experts.config, "eager")
    torch.testing.assert_close(experts(x, one.long(), one), inner @ experts.down_proj[1])
    with pytest.raises((KeyError, ValueError), match="absent"):  # noqa: PT012
        private.name_experts(experts.config, "absent")
        experts(x, one.long(), one)


@checks("ACTIVATE")
def _():
    wrapper = pytest.importorskip("peft.tuners.lora.layer").ParamWrapper
    assert f"with self.{private.ACTIVATE}(self.active_adapters):" in inspect.getsource(wrapper.forward)


@checks("mark_static")
def _():
    private.mark_static(x := torch.ones(1))
    assert x._dynamo_static_input_type

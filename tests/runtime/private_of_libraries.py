"""A check for each private name of transformers, accelerate, PEFT, TRL and DeepSpeed."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch
from images import about_images, vision_model
from models import build, checkpointed, is_before, tokens
from private_checks import checks
from torch import nn

from centrifuge._runtime import private
from centrifuge._training.layers import checkpoints


@checks("ZERO_GATHERS")
def _():
    """`make test-frameworks` trains a model that needs it."""
    zero = pytest.importorskip("deepspeed.runtime.zero.partition_parameters")
    zero.register_external_parameter(module := nn.Identity(), p := nn.Parameter(torch.ones(1)))
    assert [*vars(module)[private.ZERO_GATHERS].values()] == [p]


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


@checks("ENCODES_IMAGES_FIRST")
def _():
    model, describe = vision_model("gemma3")
    batch, seen = about_images(describe, [(0, 4)], 1)[0], []
    del batch["labels"]
    vars(model)[private.ENCODES_IMAGES_FIRST] = lambda: False
    model.model.register_forward_pre_hook(lambda _, __, x: seen.append(x.get("pixel_values")), with_kwargs=True)
    model.eval().generate(**batch, max_new_tokens=2, min_new_tokens=2)
    assert [x is not None for x in seen] == [True, False]


@checks("output_collector")
def _():
    model, seen = build("mixtral"), []
    model.model.norm.register_forward_hook(lambda *_: seen.extend(private.output_collector().get()["router_logits"]))
    model(tokens(), output_router_logits=True)
    assert len(seen) == 2


@checks("CHECKPOINT")
def _():
    """Also where transformers starts a checkpoint, and how it shows that one offloads."""
    model, calls = checkpointed(build()), []
    layer = model.model.layers[0]
    assert getattr(layer, private.CHECKPOINT).func is torch.utils.checkpoint.checkpoint
    layer.register_forward_pre_hook(lambda *_: calls.append("hook"))
    with checkpoints.around_both_runs(layer, lambda code, *args: calls.append("code") or code(*args)):
        loss = model(tokens(), labels=tokens(), use_cache=False).loss
    loss.backward()
    assert calls == (["hook", "code", "code"] if checkpoints.starts_in_forward(layer) else ["code", "hook"] * 2)
    if not is_before("5.17"):
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(offload=True)
        assert getattr(layer, private.CHECKPOINT).func.__module__ == "transformers.modeling_utils"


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


@checks("generation generation_state TRL_PREPARE TRL_SCORE TRL_GENERATE")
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


@checks("TRL_PRECOMPUTE")
def _():
    trl = pytest.importorskip("trl")
    for trainer in (trl.DPOTrainer, trl.KTOTrainer):
        assert "self.ref_model or self.model" in inspect.getsource(getattr(trainer, private.TRL_PRECOMPUTE))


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

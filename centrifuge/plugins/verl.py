"""verl's FSDP engine, patched: `actor_rollout_ref.model.external_lib=centrifuge.plugins.verl`.

verl scatters a group over the ranks, and again over the micro-batches. Within one optimizer step, or one pass with no
gradient, this engine brings each group to one rank and sorts the samples by their tokens. Results go back to the ranks
and places that they came from.

With `ulysses_sequence_parallel_size`, verl's group of ranks runs our sequence parallelism in the place of its own.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tensordict import NonTensorData
from torch import Tensor
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name, get_vendor
from verl.workers.engine import EngineRegistry
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.utils.losses import ppo_loss, sft_loss

from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._runtime.sequence_group import SequenceGroup
from centrifuge._runtime.swapping import swapped
from centrifuge._training.model import order
from centrifuge._training.model.token_rows import TokenRows
from centrifuge._training.patch import patch
from centrifuge._training.prefixes import gradients, planning, ranks, tokens
from centrifuge._training.prefixes.grouping import Summary, depth_first
from centrifuge._training.provenance import is_known
from centrifuge._training.trainers import idle_rows, record

# The policy losses that are sums over the samples, each divided by a count that is the same on all ranks.
_SUMS = "vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "dro", "cispo"


def _setting(data: Any, name: str, default: Any) -> Any:
    return tensordict_utils.get_non_tensor_data(data, name, default)


def _is_a_sum(loss: Any) -> bool:
    function, config = getattr(loss, "func", loss), getattr(loss, "keywords", {}).get("config")
    if function is ppo_loss and config is not None:
        divides_by_the_longest = config.loss_agg_mode == "seq-mean-token-sum-norm" and config.loss_scale_factor is None
        name = config.policy_loss.get("loss_mode", "vanilla")
        return name in _SUMS and is_known(get_policy_loss_fn(name)) and not divides_by_the_longest
    return loss is None or function is sft_loss


def _sequences(data: Any) -> list[dict[str, tokens.Tokens]]:
    return [tokens.read(ids[None]) for ids in data["input_ids"].cpu().unbind()]


def _response_rows(batch: Any) -> Tensor:
    """Whether each of the micro-batch's tokens predicts a token of a response."""
    prompts = batch["prompts"]
    lengths = batch["input_ids"].offsets().diff().tolist()
    before = prompts.offsets().diff() if prompts.is_nested else batch["attention_mask"][:, : prompts.shape[1]].sum(1)
    return torch.cat([torch.arange(n) >= prompt - 1 for n, prompt in zip(lengths, before.tolist(), strict=True)])


def _token_rows(batch: Any, only_responses: bool, group: SequenceGroup | None) -> TokenRows:
    ids = batch["input_ids"]
    lengths = ids.offsets().diff()
    targets = ids.values().roll(-1)
    places = torch.arange(len(targets), device=ids.device)
    if not _setting(batch, "use_remove_padding", True):
        places = (torch.arange(int(lengths.max()), device=ids.device) < lengths[:, None]).flatten().nonzero()[:, 0]
    temperatures = torch.as_tensor(batch["temperature"], dtype=torch.float32, device=ids.device)
    is_read = _response_rows(batch).to(ids.device) if only_responses else torch.ones_like(targets, dtype=torch.bool)
    return TokenRows(places, targets, temperatures.expand(len(lengths)).repeat_interleave(lengths), is_read, group)


def _runs(lengths: list[int], most: int, group: Any) -> list[list[int]]:
    """Runs of samples that follow each other, with at most `most` tokens in each. All ranks get as many runs."""
    runs, room = list[list[int]](), 0
    for i, length in enumerate(lengths):
        if length > room:
            runs, room = [*runs, []], most
        runs[-1].append(i)
        room -= length
    count = torch.tensor(len(runs), device=get_device_id())
    dist.all_reduce(count, dist.ReduceOp.MAX, group)
    for _ in range(int(count) - len(runs)):
        i = max(range(len(runs)), key=lambda i: (len(runs[i]) > 1, sum(lengths[j] for j in runs[i])))
        runs[i : i + 1] = runs[i][: len(runs[i]) // 2], runs[i][len(runs[i]) // 2 :]
    return runs


class _Turns(list[Any]):
    """Micro-batches, each of which is yielded in its turn of a plan."""

    def __init__(self, batches: list[Any], inputs: list[Any], state: Any, trains: bool) -> None:
        super().__init__(batches)
        self.accumulation = planning.plan(inputs, [state.sharing], trains=trains)

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            with planning.turn(self.accumulation):
                yield batch


@EngineRegistry.register("language_model", ["fsdp", "fsdp2"], get_device_name(), get_vendor())
class CentrifugeEngine(transformer_impl.FSDPEngineWithLMHead):
    def initialize(self) -> None:
        """verl would slice the tokens before the model sees them. We take its group, and slice the distinct rows."""
        mesh = self.ulysses_device_mesh
        self.use_ulysses_sp = False
        self.ulysses_parallel_group = None
        super().initialize()
        patch(self.module, compact=True, sequence_parallel=None if mesh is None else mesh["sp"])
        self.patch = patch_of(self.module, TRAINING)
        if not dist.get_rank():
            name = type(self.patch.model).__name__
            print(f"centrifuge: patched {name}. The gradient is {record.exactness(self.patch)}.", file=sys.stderr)

    def _gathered(self, data: Any) -> tuple[Any, Callable[[list[Any]], list[Any]]]:
        """This rank's samples, sorted; and what takes one result for each back to where its sample came from."""
        group, device = self.get_data_parallel_group(), torch.device(get_device_name())
        is_text = "multi_modal_inputs" not in data.keys() or not any(data["multi_modal_inputs"])  # noqa: SIM118
        leaving = ranks.deal([Summary.of(x[""]) if is_text else None for x in _sequences(data)], group)
        if leaving is not None:
            common = {name: x.data for name, x in data.items() if isinstance(x, NonTensorData)}
            own = data.exclude(*common)
            parcels = [tensordict_utils.index_select_tensor_dict(own, x) if x else None for x in leaving]
            arrived = ranks.exchange(parcels, device, group)
            for parcel in (parcels := [x for x in arrived if x is not None]):
                tensordict_utils.maybe_fix_3d_position_ids(parcel)
            data = tensordict_utils.concat_tensordict(parcels)
            for name, value in common.items():  # `assign_non_tensor` would take a list for one entry a sample
                tensordict_utils.assign_non_tensor_data(data, name, value)
        places = depth_first(_sequences(data))

        def returned(results: list[Any]) -> list[Any]:
            results = [x for _, x in sorted(zip(places, results, strict=True), key=lambda each: each[0])]
            if leaving is None:
                return results
            remaining = iter(results)
            parcels = [[x.clone() for x in itertools.islice(remaining, 0 if p is None else len(p))] for p in arrived]
            back = zip(itertools.chain(*leaving), itertools.chain(*ranks.exchange(parcels, device, group)), strict=True)
            return [x for _, x in sorted(back, key=lambda each: each[0])]

        return tensordict_utils.index_select_tensor_dict(data, places), returned

    def _obstacle_to_moving(self, data: Any, loss: Any) -> str | None:
        """Why samples must stay in their micro-batches, on any rank. All ranks must call it."""
        samples = [ids[None] for ids in data["input_ids"].unbind()]
        is_grouped = _setting(data, "force_group_size", 1) > 1
        own = (
            (
                None
                if _is_a_sum(loss) and not is_grouped
                else (
                    "this loss depends on which samples are in a micro-batch. Use a loss that is a sum over samples, "
                    "such as vanilla with token-mean"
                )
            )
            or gradients.hook_obstacle(self.module.parameters())
            or order.state_between_passes(self.patch, samples)
            or order.unknown_code(self.patch, self.module)
            or order.dependence_on_the_batch(self.patch, samples)
        )
        group = self.get_data_parallel_group()
        everyones: list[str | None] = [None] * dist.get_world_size(group)
        dist.all_gather_object(everyones, own, group)
        return next(filter(None, everyones), None)

    def _has_enough_idle_rows(self, data: Any, loss: Any) -> bool:
        """Samples with no advantage get no gradient, unless the loss has a KL or an entropy term."""
        config = getattr(loss, "keywords", {}).get("config")
        if getattr(loss, "func", None) is not ppo_loss or config is None or config.use_kl_loss or config.entropy_coeff:
            return False
        if not _is_a_sum(loss):
            return False
        samples = [ids[None] for ids in data["input_ids"].cpu().unbind()]
        learns = [bool(x.any()) for x in data["advantages"].unbind()]
        share = idle_rows.share(samples, learns)
        return idle_rows.is_enough(share, self.module, torch.device(get_device_name()))

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        def micro_batches(data: Any, dp_group: Any, **options: Any) -> tuple[list[Any], Any]:
            lengths = data["input_ids"].offsets().diff().tolist()
            most = _setting(data, "max_token_len_per_gpu", None)
            if moves and _setting(data, "use_dynamic_bsz", True) and most is not None:
                most *= self.ulysses_sequence_parallel_size
                if max(lengths) > most:
                    raise ValueError(
                        f"A sample has {max(lengths)} tokens, and a micro-batch may have {most}. "
                        "Raise max_token_len_per_gpu or ulysses_sequence_parallel_size."
                    )
                runs = _runs(lengths, most, dp_group)
                batches = [tensordict_utils.index_select_tensor_dict(data, run) for run in runs]
            else:
                batches, runs = stock(data=data, dp_group=dp_group, **options)
            return _Turns(
                batches, [self.prepare_model_inputs(batch)[0] for batch in batches], self.patch, not forward_only
            ), runs

        stock, before = transformer_impl.prepare_micro_batches, self.patch.history.rows
        obstacle = self._obstacle_to_moving(data, loss_function)
        if moves := obstacle is None:
            data, returned = self._gathered(data)
        else:
            self.patch.history.warn_of_work("does not bring the samples of one prompt together", obstacle)
        has_idle_rows = not forward_only and self._has_enough_idle_rows(data, loss_function)
        with (
            swapped(vars(transformer_impl), "prepare_micro_batches", micro_batches),
            swapped(vars(self.patch), "has_idle_rows", has_idle_rows),
        ):
            output = super().forward_backward_batch(data, loss_function, forward_only)
        for name, x in sorted(output["model_output"].items()) if moves else ():
            results = [each.to(x.device) for each in returned(list(x.unbind()))]
            output["model_output"][name] = torch.nested.as_nested_tensor(results, layout=torch.jagged)
        output["metrics"] |= {name: [share] for name, share in self.patch.history.shares_since(before).items()}
        return output

    # The head runs once for each distinct token that the loss reads. verl's own code then takes those logits as it
    # would take one rank's slice of the tokens, and asks for the whole in `_gather_and_unpad_packed`.

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        """The PPO loss reads the responses alone. Top-k distillation lays its teacher's tokens beside all logits."""
        is_fused = _setting(micro_batch, "use_fused_kernels", False)
        takes_no_labels = is_fused and not _setting(micro_batch, "use_remove_padding", True)
        if takes_no_labels or _setting(micro_batch, "distillation_use_topk", False):
            return super().forward_step(micro_batch, loss_function, forward_only)
        micro_batch = micro_batch.to(get_device_id())
        returns_all = forward_only or _setting(micro_batch, "return_model_output", False)
        only_responses = getattr(loss_function, "func", None) is ppo_loss and not returns_all
        rows = _token_rows(micro_batch, only_responses, self.patch.settings.sequence_parallel)
        with swapped(vars(self.patch), "rows_for_head", rows):
            return super().forward_step(micro_batch, loss_function, forward_only)

    def prepare_model_inputs(self, micro_batch: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        inputs, for_outputs = super().prepare_model_inputs(micro_batch)
        if self.patch.rows_for_head is not None:
            self.patch.rows_for_head.fused_labels = inputs.get("shift_labels")
        return inputs, for_outputs

    def prepare_model_outputs(self, output: Any, output_args: Any, micro_batch: Any, logits_processor_func: Any) -> Any:
        rows = self.patch.rows_for_head
        if rows is not None and rows.are_picked:
            own = {"input_ids_rmpad_rolled": rows.own_targets, "temperature_rmpad": rows.own_temperatures}
            output_args = output_args | own | {"pad_size": 0}
            micro_batch = micro_batch.copy()
            tensordict_utils.assign_non_tensor(micro_batch, use_remove_padding=True)
        return super().prepare_model_outputs(output, output_args, micro_batch, logits_processor_func)

    def _gather_and_unpad_packed(self, tensor: Tensor, pad_size: int) -> Tensor:
        rows = self.patch.rows_for_head
        if rows is not None and rows.are_picked:
            return rows.for_each_token(tensor)
        return super()._gather_and_unpad_packed(tensor, pad_size)

    def save_checkpoint(self, local_path: str, *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(local_path, *args, **kwargs)
        if not dist.get_rank():
            record.write(Path(local_path), self.patch.settings, record.is_exact(self.patch))

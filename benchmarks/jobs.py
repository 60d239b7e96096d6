"""The headline's jobs. Each gives our figure beside stock's and a peer's, from rounds in which they take turns."""

import copy
import functools
import importlib.util
import itertools
import json
import math
import random
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback

import centrifuge
from centrifuge.cli._bench import harness
from centrifuge.cli._bench.harness import Results, Row

SMALL, LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"num_hidden_layers": 32, "vocab_size": 128256}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 128}
INSTRUCTION = "Solve the problem step by step. End with the result after ####, as in this example."
OURS, STOCK, ROWS = "Centrifuge", "stock", "distinct rows"

Run = Callable[[], float]  # returns its seconds


@dataclass
class Setup:
    """With `data`, pretrained models on real text. Without, random ones on random words: 1B to 8B, or else tiny."""

    device: torch.device
    data: Path | None
    rounds: int = 3
    notes: list[str] = field(default_factory=list)

    @property
    def is_tiny(self) -> bool:
        return self.data is None and self.device.type == "cpu"

    def model(self, name: str = SMALL, shape: dict[str, Any] = harness.TINYLLAMA, narrow: bool = False) -> Any:
        dtype = torch.float32 if self.device.type == "cpu" and not narrow else torch.bfloat16
        if self.data:
            return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=self.device)
        shape = TINY if self.is_tiny else shape
        model = harness.llama(harness.Case(self.device, dtype, 1, 2**16, shape["num_hidden_layers"], ()), shape)
        for config in (model.config, model.generation_config):
            config.pad_token_id, config.eos_token_id, config.bos_token_id = 0, 1, None
        return model.eval()

    @functools.cached_property
    def tokenizer(self) -> Any:
        if self.data:
            return AutoTokenizer.from_pretrained(SMALL)
        words = harness.word_tokenizer(TINY["vocab_size"])
        words.pad_token, words.eos_token = "w0", "w1"
        return words

    @functools.cached_property
    def problems(self) -> list[tuple[str, str]]:
        if self.data:
            lines = (self.data / "gsm8k-train.jsonl").read_bytes().splitlines()[:64]
            return [(x["question"], x["answer"]) for x in map(json.loads, lines)]
        pick, scale = random.Random(0), 1 if self.is_tiny else 12

        def words(least: int, most: int) -> str:
            return " ".join(f"w{pick.randrange(2, 128)}" for _ in range(scale * pick.randint(least, most)))

        return [(words(15, 25), words(20, 45)) for _ in range(64)]

    def prompt(self, number: int) -> list[dict[str, str]]:
        """The system prompt is an instruction and one worked example."""
        system = "\n\n".join((INSTRUCTION, *self.problems[-1]))
        return [{"role": "system", "content": system}, {"role": "user", "content": self.problems[number][0]}]

    def answer(self, number: int) -> list[dict[str, str]]:
        return [{"role": "assistant", "content": self.problems[number][1]}]

    def text(self, count: int) -> torch.Tensor:
        if self.data is None:
            return torch.randint(2, 128, (count,), device=self.device)
        text = (self.data / "wikitext2-valid.txt").read_text(encoding="utf-8")[: 8 * count]
        return torch.tensor(self.tokenizer.encode(text, verbose=False)[:count], device=self.device)

    def has(self, job: str, *packages: str) -> bool:
        absent = [name for name in packages if importlib.util.find_spec(name) is None]
        self.notes += [f"{job}: not measured, as it needs {' and '.join(absent)}"] * bool(absent)
        return not absent

    def timed(self, work: Callable[[], object]) -> float:
        start = harness.now(self.device)
        work()
        return harness.now(self.device) - start

    def in_turns(self, runs: dict[str, Run], warm_up: bool = True) -> dict[str, list[float]]:
        seconds = {name: list[float]() for name in runs}
        for done in range(self.rounds + warm_up):
            for name in list(runs)[:: (-1) ** done]:
                seconds[name].append(runs[name]())
        return {name: x[warm_up:] for name, x in seconds.items()}


def _rows(job: str, model: Any, size: tuple[int, int], metric: str, found: dict[str, list[float]]) -> Iterator[Row]:
    """Ours against each other candidate."""
    name = Path(model.name_or_path).name or f"{model.num_parameters() / 1e9:.1f}B, random weights"
    settings = {"candidate": OURS, "model": name, "dtype": str(model.dtype).removeprefix("torch.")}
    settings |= {"batch": size[0], "tokens": size[1]}
    unit = "count" if metric in (ROWS, "perplexity", "answers found") else "seconds"
    return (
        Row(job, settings, metric, unit, found[OURS], other, x, None) for other, x in found.items() if other != OURS
    )


def stepping(setup: Setup, trainer: Any, stack: ExitStack) -> Run:
    """Each call lets `train()` make one more step, with its sampling and its optimizer."""
    from greenlet import getcurrent, greenlet

    caller, training, seeds = getcurrent(), greenlet(trainer.train), itertools.count()

    class Pause(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            torch.manual_seed(next(seeds))  # so that all candidates sample the same completions

        def on_step_end(self, *_: Any, **__: Any) -> None:
            caller.switch()

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Pause)
    stack.callback(training.throw)
    return functools.partial(setup.timed, training.switch)


def _counting_rows(model: Any, run: Run, counts: dict[str, list[float]]) -> Run:
    """Counts the rows that each step trains on, padding included, and the distinct prefixes among its real tokens."""
    batches = list[tuple[torch.Tensor, torch.Tensor]]()

    def note(_: Any, args: Any, inputs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            batches.append((inputs["input_ids"], inputs["attention_mask"]))

    def counted() -> float:
        seconds, tree = run(), dict[tuple[int, int], int]()
        for ids, mask in batches:
            for row, is_real in zip(ids, mask.bool(), strict=True):
                functools.reduce(lambda node, x: tree.setdefault((node, x), len(tree)), row[is_real].tolist(), -1)
        counts[OURS].append(len(tree))
        counts[STOCK].append(sum(ids.numel() for ids, _ in batches))
        batches.clear()
        return seconds

    model.base_model.register_forward_pre_hook(note, with_kwargs=True)
    return counted


def _frozen_models(kind: str, stock: Any, parts: dict[str, Any]) -> dict[str, Any]:
    """Each trainer has its own, as ours is patched while the run lasts."""
    if kind == "DPO":
        return {"ref_model": copy.deepcopy(stock)}
    return {"teacher_model": harness.twin(parts["teacher_model"])} if kind == "Distillation" else {}


def _trainers(
    setup: Setup, job: str, kind: str, records: list[Any], options: dict[str, Any], **parts: Any
) -> list[Row]:
    """TRL's trainer of this `kind` with its defaults, which include checkpointing. `peers` have other options.

    The other `parts` go to the trainer.
    """
    if not setup.has(job, "trl", "datasets", "greenlet"):
        return []
    import trl
    from datasets import Dataset

    stock = parts.pop("model", None) or setup.model()
    peers = parts.pop("peers")
    parts.setdefault("processing_class", setup.tokenizer)
    trainers, runs = {}, {}
    with ExitStack() as stack:
        options |= {"output_dir": stack.enter_context(tempfile.TemporaryDirectory()), "max_steps": 1000}
        options |= {"use_cpu": setup.device.type == "cpu", "bf16": False, "report_to": [], "logging_steps": 1}
        options |= {"save_strategy": "no", "disable_tqdm": True}
        for name, own in ({STOCK: {}} | peers | {OURS: {}}).items():
            model, arguments = copy.deepcopy(stock), getattr(trl, f"{kind}Config")(**options | own)
            trainers[name] = getattr(trl, f"{kind}Trainer")(
                centrifuge.patch(model) if name == OURS else model,
                args=arguments,
                train_dataset=Dataset.from_list(records),
                **parts | _frozen_models(kind, stock, parts),
            )
            runs[name] = stepping(setup, trainers[name], stack)
        counts = {OURS: list[float](), STOCK: list[float]()}
        runs[STOCK] = _counting_rows(trainers[STOCK].model, runs[STOCK], counts)
        seconds = setup.in_turns(runs)
    distinct = {name: x[1:] for name, x in counts.items()}
    size = options["per_device_train_batch_size"], round(distinct[STOCK][0])
    return [*_rows(job, stock, size, "step", seconds), *_rows(job, stock, size, ROWS, distinct)]


def _batches(size: int, count: int) -> dict[str, Any]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}


def _packing(setup: Setup) -> dict[str, Any]:
    """TRL's packed layout, which has no padding. It takes a pack at a time, which SDPA is fastest on."""
    return _batches(1, 8) | {"packing": True, "max_length": 1024 if setup.device.type == "cpu" else 4096}


def _on_chats(setup: Setup, job: str, model: Any, peers: dict[str, Any]) -> list[Row]:
    """Each step has the same eight chats."""
    chats = [{"prompt": setup.prompt(i), "completion": setup.answer(i)} for i in range(8)]
    options = _batches(8, 1) | {"max_length": None}
    return _trainers(setup, job, "SFT", chats, options, model=model, peers=peers)


def chat_sft(setup: Setup) -> list[Row]:
    return _on_chats(setup, "chat SFT", setup.model(), {"packing": _packing(setup)})


def hybrid(setup: Setup) -> list[Row]:
    """Qwen3.5-0.8B's shape with random weights, and our tokenizer's vocabulary. A CPU runs four layers.

    Packing needs its GPU kernels. One chat a micro-batch has no padding either.
    """
    shape = harness.QWEN3_5 | {"vocab_size": len(setup.tokenizer), "pad_token_id": setup.tokenizer.pad_token_id}
    if setup.is_tiny:
        shape |= TINY | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    on_cpu = setup.device.type == "cpu"
    layers = 4 if on_cpu else shape["num_hidden_layers"]
    case = harness.Case(setup.device, torch.float32 if on_cpu else torch.bfloat16, 1, 2**16, layers, ())
    model = harness.llama(case, shape | {"num_hidden_layers": layers})
    model.name_or_path = f"{layers} layers of {'a tiny hybrid' if setup.is_tiny else 'Qwen3.5-0.8B'}, random weights"
    return _on_chats(setup, "hybrid", model, {"one chat at a time": _batches(1, 8)})


def dpo(setup: Setup) -> list[Row]:
    """TRL has no padding-free layout for DPO. One pair a micro-batch has the least padding."""
    pairs = [{"prompt": setup.prompt(i), "chosen": setup.answer(i), "rejected": setup.answer(i + 4)} for i in range(4)]
    options = _batches(4, 1) | {"max_length": None}
    return _trainers(setup, "DPO", "DPO", pairs, options, peers={"one pair at a time": _batches(1, 4)})


def _on_groups(setup: Setup, job: str, records: list[Any], tokens: int, **parts: Any) -> list[Row]:
    """GRPO at one completion a micro-batch. TRL has no padding-free layout for it; the peer batches the group."""
    options = _batches(1, 8) | {"num_generations": 8, "max_completion_length": tokens}
    return _trainers(setup, job, "GRPO", records, options, peers={"one micro-batch": _batches(8, 1)}, **parts)


def grpo(setup: Setup) -> list[Row]:
    def reward(completions: list[Any], **_: Any) -> list[float]:
        """The share of digits, which parts the completions of even a weak model."""
        return [sum(map(str.isdigit, x[0]["content"])) / (len(x[0]["content"]) + 1) for x in completions]

    prompts = [{"prompt": setup.prompt(i)} for i in range(32)]
    return _on_groups(setup, "GRPO", prompts, 4 if setup.is_tiny else 64, reward_funcs=reward)


def image(setup: Setup) -> list[Row]:
    """GRPO on one picture a step, with a tower that trains."""
    if setup.data is None:
        setup.notes.append("image: not measured, as it needs a pretrained model's processor")
        return []
    import pictures

    model, processor = pictures.model_and_processor(setup.device)
    parts = {"model": model, "processing_class": processor, "reward_funcs": pictures.colours_named}
    return _on_groups(setup, "image", [pictures.record(seed) for seed in range(16)], 24, **parts)


def distillation(setup: Setup) -> list[Row]:
    """The student answers four questions, and learns from the teacher's logits on its answers."""
    prompts = [{"prompt": setup.prompt(i)} for i in range(32)]
    options = _batches(4, 1) | {"max_completion_length": 4 if setup.is_tiny else 32}
    parts = {"teacher_model": setup.model(LARGER), "peers": {"one prompt at a time": _batches(1, 4)}}
    return _trainers(setup, "distillation", "Distillation", prompts, options, **parts)


def turns(setup: Setup) -> list[Row]:
    history, samples = list[dict[str, str]](), []
    for i in range(5):
        history = [*history, setup.prompt(i)[1], *setup.answer(i)]
        samples.append({"prompt": history[:-1], "completion": history[-1:]})
    options = _batches(1, 5) | {"max_length": None}
    return _trainers(setup, "turns", "SFT", samples, options, peers={"packing": _packing(setup)})


def filtering(setup: Setup) -> list[Row]:
    """The study's LoRA on answers alone. The time to stock's last loss is the steps to it, times a step."""
    if setup.data is None:
        setup.notes.append("filtering: not measured, as random weights learn nothing; the `train` suite times its step")
    if setup.data is None or not setup.has("filtering", "trl", "peft"):
        return []
    from study.settings import Completions, steps_to

    job, names = (
        Completions(setup.data),
        {STOCK: "stock", "padding-free": "padding_free", "exact": "exact", OURS: "filtered"},
    )
    trainings = {name: job.training(method, job.rate, 0) for name, method in names.items()}
    seconds = setup.in_turns({name: lambda x=x: next(x)[1] for name, x in trainings.items()})
    job.checks, needs = range(job.steps, 99), []
    goals = [job.curve("exact", job.rate, seed, job.steps)[-1][1] for seed in (1, 2)]  # which has stock's gradient
    job.checks = range(job.steps - 2, 99, 3)
    for seed, goal in enumerate(goals, 1):
        needs.append(steps_to(job.curve("filtered", job.rate, seed, job.steps + 4), goal, 1))
    setup.notes.append(
        f"filtering: stock's loss of step {job.steps} came at steps {', '.join(f'{x:.1f}' for x in needs)}"
    )
    steps = {name: statistics.mean(needs) if name == OURS else job.steps for name in names}
    found = {name: [steps[name] * x for x in each] for name, each in seconds.items()}
    return list(_rows("filtering", job.model("stock"), (8, 0), "time to stock's loss", found))


@torch.no_grad()
def long_prompt(setup: Setup) -> list[Row]:
    """Each round hides twenty facts in another text, reads it, and asks for them all."""
    from prefill import tasks

    length = 8192 if setup.data else 1024 if setup.is_tiny else 32768
    stock, texts = setup.model(shape=LLAMA_8B), setup.text(length * setup.rounds).view(-1, length)
    sparse = centrifuge.patch_prefill(harness.twin(stock), length // 8, heads=centrifuge.find_heads(stock))
    found = {STOCK: list[float](), OURS: list[float]()}

    def read(name: str, model: Any, rounds: Iterator[int]) -> float:
        quiz = tasks.Quiz(model, setup.tokenizer, texts[seed := next(rounds) % len(texts)], seed)
        quiz.hide([*tasks.NEEDLES, *tasks.MORE_NEEDLES, *quiz.keys()], (0, -0.05, -0.02, 0.03), 3 * tasks.TAIL)
        seconds = setup.timed(lambda: quiz.read(2 * length))
        if setup.data:
            found[name].append(sum(x.is_right for x in quiz.ask(quiz.draw.sample(range(20), 20))))
        return seconds

    runs = {name: functools.partial(read, name, x, itertools.count()) for name, x in ((STOCK, stock), (OURS, sparse))}
    size = 1, length - 3 * tasks.TAIL
    rows = list(_rows("long prompt", stock, size, "first token", setup.in_turns(runs, warm_up=not setup.data)))
    totals = {name: [sum(x)] for name, x in found.items()}
    return rows + list(_rows("long prompt", stock, size, "answers found", totals) if setup.data else ())


@torch.no_grad()
def generation(setup: Setup) -> list[Row]:
    """Greedy, for 64 tokens after 16, in bf16. Perplexity is in fp32, on 4,096 tokens."""
    stock, ids, new = setup.model(LARGER, LLAMA_8B, narrow=True), setup.text(16)[None], 2 if setup.is_tiny else 64
    models = {STOCK: stock, OURS: centrifuge.quantize(harness.twin(stock))}
    models |= (
        {"bitsandbytes": harness.nf4_model(harness.twin(stock))} if setup.has("bitsandbytes", "bitsandbytes") else {}
    )
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": new, "min_new_tokens": new, "do_sample": False}
    runs = {name: lambda x=x: setup.timed(lambda: x.generate(ids, **options)) / new for name, x in models.items()}
    with tempfile.TemporaryDirectory() as folder:
        if reason := harness.llama_cpp.missing() if setup.data and ids.is_cpu else "it is compared on a CPU alone":
            setup.notes.append(f"llama.cpp: not measured, as {reason}")
        else:
            path = harness.llama_cpp.quantized(stock, Path(folder))
            runs["llama.cpp"] = functools.partial(harness.llama_cpp.seconds_a_token, path, ids.shape[1], new)
        rows = list(_rows("4-bit generation", stock, (1, new), "token", setup.in_turns(runs)))
    if setup.data is None:
        return rows
    text, wide = setup.text(4096).view(-1, 1, 1024), setup.model(LARGER)
    nf4 = centrifuge.BOF4Config("nf4", outlier_quantile=None, search=False)  # bitsandbytes' weights
    models = {STOCK: wide} | {
        name: centrifuge.quantize(harness.twin(wide), x) for name, x in ((OURS, None), ("NF4", nf4))
    }
    losses = {
        name: [math.exp(statistics.mean(float(x(row, labels=row).loss) for row in text))] for name, x in models.items()
    }
    return rows + list(_rows("4-bit generation", wide, (4, 1024), "perplexity", losses))


def sharing(setup: Setup) -> list[Row]:
    """A forward and backward on eight sequences that begin alike, with a loss on every token."""
    stock, length = setup.model().train(), 256 if setup.device.type == "cpu" else 1024
    ours, rows = centrifuge.patch(harness.twin(stock)), setup.text(8 * length).view(8, -1)

    def step(model: Any, shared: int) -> float:
        ids = torch.cat((rows[:1, :shared].expand(8, -1), rows[:, shared:]), 1)
        stock.zero_grad()
        return setup.timed(lambda: model(ids, labels=ids, use_cache=False).loss.backward())

    shares = [length * eighths // 8 for eighths in (7, 6, 4, 2, 0)]
    step(ours, shares[0])
    runs = {f"{x}": functools.partial(step, ours, x) for x in shares} | {STOCK: functools.partial(step, stock, 0)}
    seconds, found = setup.in_turns(runs, warm_up=not setup.data), []
    for shared in shares:
        (row,) = _rows("sharing", stock, (8, length), "step", {OURS: seconds[f"{shared}"], STOCK: seconds[STOCK]})
        row.settings = row.settings | {"shared": shared / length}
        found.append(row)
    return found


_EXACT = chat_sft, dpo, grpo, turns, distillation, hybrid, image
JOBS = {job.__name__: job for job in (*_EXACT, filtering, long_prompt, generation, sharing)}


def measure(name: str, device: torch.device, data: Path | None = None, rounds: int = 3) -> Results:
    setup = Setup(device, data, rounds)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Centrifuge expects no gain")
        return Results.now(device, JOBS[name](setup), setup.notes)

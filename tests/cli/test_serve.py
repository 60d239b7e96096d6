"""`centrifuge serve`, through the real `openai` client. Replies are checked against the same model run here."""

import contextlib
import functools
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai_fields
import pytest
import torch
from models import tokens, words
from transformers import AutoModelForCausalLM, AutoTokenizer

import centrifuge
from centrifuge.cli._main import main
from centrifuge.cli._serve import command as serve_command
from centrifuge.cli._shared.methods import Methods

openai = pytest.importorskip("openai")
recent = pytest.mark.skipif(bool(serve_command.missing()), reason=f"the server cannot start: {serve_command.missing()}")

BUDGET, LAYERS, NEW = 16, 2, 6
SIZES = ((1, 3), 6), ((3, 6), 2)  # the lengths and the number of tokens, and of stop strings
MANUAL, MODEL = Path(__file__).parents[2] / "docs/serve.md", "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def continuation(model, ids):
    whole = model.generate(ids[None], attention_mask=torch.ones_like(ids[None]), max_new_tokens=NEW, do_sample=False)
    return words(whole[0, len(ids) :])


@pytest.fixture(scope="module")
def checkpoint(saved_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bof4")
    centrifuge.quantize(load(saved_llama)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(saved_llama).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def serving(folder, saved, *options):
    (folder / MODEL).parent.mkdir()
    shutil.copytree(saved, folder / MODEL)
    (folder / MODEL / "chat_template.jinja").write_text(openai_fields.TEMPLATE)
    command = [sys.executable, Path(__file__).with_name("serve_spied.py"), "serve", MODEL, "--port", 0, *options]
    with subprocess.Popen([*map(str, command), "--device", "cpu"], cwd=folder, stdout=subprocess.PIPE) as process:
        try:
            said = next((line.decode() for line in process.stdout if line.startswith(b"Serving")), "")
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", said)[0]
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=120) as client:
                yield SimpleNamespace(
                    said=said,
                    url=url,
                    complete=functools.partial(client.completions.create, model=MODEL, temperature=0),
                    chat=functools.partial(client.chat.completions.create, model=MODEL, temperature=0),
                    calls=lambda name: (folder / name).stat().st_size,
                )
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=60)  # the pipe closes only when the model's process has ended too
            assert process.returncode in (0, 130)
        finally:
            process.kill()


def the_kernels_run(server, reply, want, unpatched, steps):
    ids = tokens(1, 600, seed=3)[0]  # whose continuation shows whether each method ran
    assert reply(ids) == want(ids) not in [continuation(model, ids) for model in unpatched]
    assert server.calls("quoka") == LAYERS * steps
    assert server.calls("bof4") >= 7 * LAYERS * (NEW - 1)
    assert reply(ids[:20]) == want(ids[:20])
    assert server.calls("quoka") == LAYERS * steps


def chats_stream(server, want):
    ids = tokens(1, 500, seed=2)[0]
    stream = server.chat(messages=[{"role": "user", "content": words(ids)}], max_tokens=NEW, stream=True)
    pieces = [x.choices[0].delta.content for x in stream if x.choices and x.choices[0].delta.content]
    assert len(pieces) > 1
    assert "".join(pieces).strip() == want(ids)


def the_manuals_client_runs(server, capsys):
    (example,) = (x for x in re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL) if "OpenAI" in x)
    exec(example.replace("http://127.0.0.1:8000/v1", server.url), {})
    assert re.fullmatch(r"( ?w\d+){16}\n", capsys.readouterr().out)


def eight_requests_run_at_once(server, reply, want):
    prompts, before = [tokens(1, 10 if i % 2 else 400 + i, seed=10 + i)[0] for i in range(8)], server.calls("quoka")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, prompts)) == list(map(want, prompts))
    assert server.calls("quoka") > before


def a_dropped_connection_ends_its_request(server, reply, want):
    ids, before = tokens(1, 8)[0], server.calls("bof4")
    with server.complete(prompt=words(ids), max_tokens=2000, stream=True) as stream:
        next(iter(stream))
    counts = []
    while len(counts) < 3 or counts[-1] - counts[-2] > 7 * LAYERS * NEW:  # until only our own reply is made
        assert reply(ids) == want(ids)
        counts.append(server.calls("bof4"))
    assert counts[-1] - before < 7 * LAYERS * 1000


def a_long_prompt_is_refused(server, reply, want):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="has 2100 tokens, but the model takes at most 2048"):
            server.complete(prompt="w5 " * 2100, max_tokens=1, stream=stream)
    with pytest.raises(openai.BadRequestError, match="must be a string"):
        server.complete(prompt=[5, 6])
    assert reply(ids := tokens(1, 9)[0]) == want(ids)


@recent
@pytest.mark.parametrize("batching", [False, True], ids=["quantized as it loads", "checkpoint, continuous batching"])
def test_a_server(saved_llama, checkpoint, tmp_path, capsys, batching):
    """One test, as a server is slow to start. No batch is large enough to cut a prompt."""
    sparse = functools.partial(centrifuge.patch_prefill, budget=BUDGET, decode_budget=None if batching else 256)
    want = functools.partial(continuation, sparse(load(checkpoint)))
    batched = checkpoint, "--continuous-batching", "--cb-num-blocks", 64, "--cb-max-batch-tokens", 2048
    with serving(
        tmp_path,
        *(batched if batching else (saved_llama, "--bof4", "--decode-budget", 256)),
        "--quoka",
        "--budget",
        BUDGET,
    ) as server:

        def reply(ids):
            return server.complete(prompt=words(ids), max_tokens=NEW).choices[0].text.strip()

        assert f"QuoKA (budget {BUDGET}, 8 queries, heads)" in server.said
        the_kernels_run(server, reply, want, [load(checkpoint), sparse(load(saved_llama))], 1 if batching else NEW)
        chats_stream(server, want)
        the_manuals_client_runs(server, capsys)
        eight_requests_run_at_once(server, reply, want)
        a_dropped_connection_ends_its_request(server, reply, want)
        a_long_prompt_is_refused(server, reply, want)
        openai_fields.check_all(server.url, MODEL, load(checkpoint), batching)


@recent
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{model} --budget 8", "settings of --quoka"),
        ("{model} --quoka --queries 999", "--queries"),
        ("{model} --decode-budget 8", "--decode-budget"),
        ("{model} --decode-budget 64 --continuous-batching", "copies out"),
        ("{model} --quoka --heads {model}/model.safetensors", "as JSON"),
        ("{model} --bof4 --quantization bnb-4bit", "choose one"),
        ("{model} --api-server-count 2", "not supported"),
        ("{model} --quokka", "--quokka"),
        ("{model} --device cuda:99", "no device"),
        ("{model} --port {taken}", "choose another --port"),
        pytest.param("{model} --max-model-len 4096", "longer than the model's", marks=pytest.mark.exhaustive),
        ("{checkpoint} --bof4", "already quantized"),
        ("{model} --base {model}", "is a whole model"),
        ("{empty}", "{empty}"),
    ],
)
def test_refusals(saved_llama, checkpoint, tmp_path, capsys, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        names = {"model": saved_llama, "checkpoint": checkpoint, "empty": tmp_path, "taken": taken.getsockname()[1]}
        assert main(["serve", "--port", "0", *arguments.format(**names).split()]) == 2
    said = capsys.readouterr()
    assert cause.format(**names) in said.err
    assert "Serving" not in said.out


@recent
def test_the_model_loads_in_a_thread_that_ends(monkeypatch):
    """Or that thread's OpenMP workers would stay, and slow down those of the thread that generates."""
    from centrifuge.cli._serve import server as serve_server

    monkeypatch.setattr(serve_server.Loader, "_load", lambda *_: (threading.current_thread(), None))
    loader = serve_server.Loader(serve_server.ModelLoader("cpu"), Methods(None, True), None)
    thread, _ = loader.load_model_and_processor("model")
    thread.join(30)
    assert not thread.is_alive()


@recent
@pytest.mark.parametrize("seed", range(4))
def test_a_stop_string_is_found_however_the_text_is_cut_into_tokens(seed):
    from centrifuge.cli._serve.stopping import Stopper

    pick = random.Random(seed)
    for _ in range(200):
        pieces, stops = (["".join(pick.choices("ab", k=pick.randint(*n))) for _ in range(k)] for n, k in SIZES)
        out, ends = [], []
        queue, streamer = SimpleNamespace(put_nowait=out.append), SimpleNamespace(put_token=None, cancel=lambda: None)
        Stopper(queue, streamer, stops, functools.partial(ends.append, True))
        for piece in (*pieces, None):
            queue.put_nowait(piece)
        texts = ["".join(pieces[: i + 1]) for i in range(len(pieces))]
        text = next((x for x in texts if any(stop in x for stop in stops)), texts[-1])
        assert ("".join(out[:-1]), out[-1]) == (re.split("|".join(stops), text)[0], None)
        assert len(ends) == any(stop in text for stop in stops)


@recent
def test_tools_that_the_chat_template_would_drop_are_refused():
    from centrifuge.cli._serve import checks, routes

    body = {"messages": [{"role": "user", "content": "w5"}], "tools": [openai_fields.TOOL]}
    engine = SimpleNamespace(processor=SimpleNamespace(chat_template="{{ messages }}"))
    with pytest.raises(ValueError, match="tools; its model's chat template has no place"):
        routes._check_model(checks.checked(checks.Chat, body), engine)


def test_an_old_transformers_is_named(saved_llama, monkeypatch, capsys):
    monkeypatch.setattr(serve_command.transformers, "__version__", "5.17.0")
    assert main(["serve", str(saved_llama)]) == 2
    assert (
        "transformers 5.27 or later; install them, or in a clone run pip install '.[serve]'" in capsys.readouterr().err
    )


@recent
def test_the_loader_takes_an_adapters_folder(saved_llama, tmp_path):
    from saved_adapters import adapter_of

    from centrifuge.cli._serve import server as serve_server

    trained = adapter_of(saved_llama, tmp_path)
    loader = serve_server.Loader(serve_server.ModelLoader("cpu"), Methods(None, False), None)
    model, processor = loader.load_model_and_processor(str(tmp_path))
    assert (loader.load_config(str(tmp_path))[0].model_type, processor.encode("w7")) == ("llama", [7])
    torch.testing.assert_close(model(tokens()).logits, trained(tokens()).logits, rtol=1e-3, atol=1e-4)

"""What `centrifuge bench --suite serve` measures: real servers, through the `openai` client."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch

from centrifuge.cli._bench.cases import SMOLLM2, Candidate, Case, Skip, llama, word_tokenizer
from centrifuge.cli._serve import command as serve_command
from centrifuge.cli._shared import machine
from centrifuge.cli._shared.errors import UsageError

NEW_TOKENS = 32
_STOCK = "unpatched server"


class _Servers:
    """They share one model with random weights, and stop when their candidates are gone."""

    def __init__(self, case: Case) -> None:
        self.case, self.cleanup = case, contextlib.ExitStack()
        weakref.finalize(self, self.cleanup.close)
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()))
        model = llama(case, SMOLLM2)
        model.config.max_position_embeddings += NEW_TOKENS
        model.config.eos_token_id = model.generation_config.eos_token_id = None
        model.save_pretrained(self.folder)
        self.words = model.config.vocab_size
        word_tokenizer(self.words).save_pretrained(self.folder)

    def _start(self, options: list[str]) -> str:
        command = [sys.executable, "-m", "centrifuge", "serve", str(self.folder), "--port", "0", *options]
        log = self.cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        environment = os.environ | {"HF_HUB_OFFLINE": "1"} | machine.KEEP_FREED_MEMORY
        process = self.cleanup.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment)
        )
        self.cleanup.callback(process.terminate)
        lines = process.stdout or iter(())
        if found := next(filter(None, (re.fullmatch(r"Serving .* at (\S+)\n", line) for line in lines)), None):
            threading.Thread(target=list, args=(lines,), daemon=True).start()  # a full pipe would block the server
            return found[1]
        log.seek(0)
        raise UsageError(f"a server did not start: {log.read()[-2000:].strip()}")

    def candidate(self, name: str, options: list[str], *baselines: Candidate) -> Candidate:
        import openai

        url = self._start([*options, "--device", str(self.case.device)])
        client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=None)
        self.cleanup.enter_context(client)

        def run() -> dict[str, float]:
            prompt = " ".join(f"w{i}" for i in torch.randint(self.words, (self.case.tokens,)).tolist())
            start = time.perf_counter()
            stream = client.chat.completions.create(
                model=str(self.folder),
                messages=[{"role": "user", "content": prompt}],
                max_tokens=NEW_TOKENS,
                temperature=0,
                stream=True,
            )
            pieces = [(time.perf_counter(), x.choices[0].delta.content) for x in stream if x.choices]
            times = [when for when, text in pieces for _ in (text or "").split()]  # a piece may hold several tokens
            if len(times) != NEW_TOKENS:
                raise UsageError(f"{name}: the server sent {len(times)} of {NEW_TOKENS} tokens")
            return {"first token": times[0] - start, "token": (times[-1] - times[0]) / (NEW_TOKENS - 1)}

        return Candidate(name, run, None, baselines)


def serve(case: Case, skip: Skip) -> Iterator[Candidate]:
    if reason := serve_command.missing():
        skip(f"serve: not measured, as {reason}")
        return
    if case.batch != 1:
        raise UsageError("the serve suite sends one request at a time; leave out --batch")
    servers, sparse = _Servers(case), ["--quoka", "--budget", str(case.budget)]
    yield (stock := servers.candidate(_STOCK, []))
    for name, options in {"--quoka": sparse, "--bof4": ["--bof4"], "--quoka --bof4": [*sparse, "--bof4"]}.items():
        yield servers.candidate(name, options, stock)

"""Each field of OpenAI's chat and completion requests, against a running server and the same model run here."""

import collections
import contextlib
import importlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import torch
from models import VOCAB, words

# A chat is its messages' words, with those of the names of its tools, speakers and calls.
TEMPLATE = (
    "{% for x in tools or [] %}{{ x.function.name }} {% endfor %}{% for m in messages %}{{ m.name }} {{ m.content }} "
    "{% for x in m.tool_calls or [] %}{{ x.function.name }} {{ x.function.arguments.a }} {% endfor %}{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "w9", "parameters": {}}}
PROMPT, LENGTH = [5, 6, 7], 12
CHAT, TEXT = "chat/completions", "completions"
LABELS = {"metadata": {"a": "b"}, "prompt_cache_options": {}, "prompt_cache_retention": "24h"}
LABELS |= dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), "a")
WITH_EFFECT = {"model", "messages", "prompt", "tools", "max_tokens", "max_completion_tokens", "temperature", "top_p"}
WITH_EFFECT |= {"seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias", "stream", "stream_options"}
REFUSED = {"n": 2, "best_of": 2, "logprobs": True, "top_logprobs": 2, "echo": True, "store": True, "suffix": "w5"}
REFUSED |= {"response_format": {"type": "json_object"}, "tool_choice": "required", "modalities": ["audio"]}


def post(url, body):
    address = urlsplit(url)
    with contextlib.closing(HTTPConnection(address.netloc, timeout=120)) as connection:
        connection.request("POST", address.path, json.dumps(body), {"content-type": "application/json"})
        text = (response := connection.getresponse()).read().decode()
    return SimpleNamespace(status_code=response.status, text=text, json=lambda: json.loads(text))


@dataclass
class Route:
    url: str
    name: str
    route: str
    model: torch.nn.Module
    batching: bool

    def post(self, **fields):
        start = {"prompt": words(PROMPT)} if self.route == TEXT else {"messages": [user(words(PROMPT))]}
        return post(f"{self.url}/{self.route}", {"model": self.name, "max_tokens": LENGTH} | start | fields)

    def reply(self, **fields):
        """The text, why it ended, and its number of tokens."""
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        if not fields.get("stream"):
            chunks = [response.json()]
        else:
            *events, last = (line.removeprefix("data: ") for line in response.text.splitlines() if line)
            assert last == "[DONE]"
            chunks = list(map(json.loads, events))
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        text = "".join(x.get("text") or x.get("message", x.get("delta", {})).get("content") or "" for x in choices)
        return text.strip(), choices[-1]["finish_reason"], chunks[-1].get("usage", {}).get("completion_tokens")

    def text(self, **fields):
        return self.reply(**fields)[0]

    def refuses(self, cause, **fields):
        response = self.post(**fields)
        assert (response.status_code, cause in response.text) == (400, True), (fields, response.text)

    @torch.no_grad()
    def greedy(self, prompt=PROMPT, frequency_penalty=0, presence_penalty=0, logit_bias=()):
        reply = []
        for _ in range(LENGTH):
            scores = self.model(torch.tensor([prompt + reply])).logits[0, -1]
            for token, count in collections.Counter(reply).items():
                scores[token] -= frequency_penalty * count + presence_penalty
            for token in logit_bias:
                scores[int(token)] += logit_bias[token]
            reply.append(int(scores.argmax()))
        return words(reply)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def lengths(route):
    assert route.reply() == (route.greedy(), "length", LENGTH)
    assert route.reply(stream=True) == (route.greedy(), "length", None)
    assert route.reply(stream=True, stream_options={"include_usage": True}, max_tokens=3)[2] == 3
    assert route.route == TEXT or route.reply(max_completion_tokens=2)[2] == 2
    assert route.route == CHAT or route.reply(prompt="w5 " * 2045)[1:] == ("length", 3)


def sampling(route):
    """The model's own settings ask for no sampling."""
    assert route.text(temperature=0, seed=1) == route.text(temperature=1e-40) == route.greedy()
    assert route.text(temperature=1e-4) == route.text(temperature=2, top_p=1e-6) == route.greedy()
    assert len({route.greedy(), route.text(temperature=1), route.text(temperature=1), route.text(top_p=0.99)}) == 4
    hot = [int(word[1:]) for word in route.text(temperature=100, max_tokens=60).split()]
    scores = route.model(torch.tensor([PROMPT + hot])).logits[0, len(PROMPT) - 1 : -1]
    assert (scores > scores.gather(1, torch.tensor(hot)[:, None])).sum(1).max() > 50  # no hidden top_k
    assert route.text(temperature=2, generation_config='{"top_k": 1}') == route.greedy()
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda x: route.text(temperature=x), (0, 1, 0, 1)))
    assert [reply == route.greedy() for reply in replies] == [True, False, True, False]
    if route.batching:
        route.refuses("seed", temperature=1, seed=1)
        route.refuses("num_beams", generation_config='{"num_beams": 2}')
    else:
        first, again, other = (route.text(temperature=1, seed=seed) for seed in (1, 1, 2))
        assert first == again != other


def penalties(route):
    first = route.greedy().split()[0][1:]
    for fields in (
        {"frequency_penalty": -1.5},
        {"presence_penalty": -2},
        {"logit_bias": {first: -100, "0": 1}},
        {"logit_bias": {"8": 2.5}, "frequency_penalty": 0.5},
    ):
        if route.batching:
            route.refuses("without --continuous-batching", **fields)
        else:
            assert route.text(**fields) == route.greedy(**fields) != route.greedy(), fields


def stops(route):
    whole = route.greedy()
    for stop in (whole[9:16], [whole[9:16], "never"], whole[-8:]):
        want = whole.partition(stop if isinstance(stop, str) else stop[0])[0].strip()
        for stream in (False, True):
            assert route.reply(stop=stop, stream=stream)[:2] == (want, "stop")
    assert route.reply(stop=whole[:6], max_tokens=2000)[2] <= 3
    assert route.reply(stop=whole[-3:] + " x")[:2] == route.reply(stop=[])[:2] == (whole, "length")


def messages(route):
    call = {"id": "a", "type": "function", "function": {"name": "w11", "arguments": '{"a": "w12"}'}}
    chat = [
        user([{"type": "text", "text": "w5"}], name="w4"),
        {"role": "assistant", "content": "w10", "tool_calls": [call]},
    ]
    assert (
        route.text(messages=chat, tools=[TOOL]) == route.greedy([9, 4, 5, 10, 11, 12]) != route.greedy([9, 5, 11, 12])
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for message, cause in (
        ({}, "role"),
        (user(5), "content"),
        (user("\ud83d"), "surrogate"),
        (user([{"type": "text"}]), "holds no text"),
        (user([{"type": "file", "file": {}}]), "holds no text"),
        (user([image]), "its model takes none"),
        (user("w5", tool_calls=[{}]), "tool_calls.0.function"),
        (user("w5", tool_calls=[{"function": {"name": "a", "arguments": "{"}}]), "arguments"),
    ):
        route.refuses(cause, messages=[message])
    route.refuses("messages", messages=[])
    route.refuses("tools.0", tools=[{}])
    route.refuses("strict", tools=[TOOL | {"function": {"name": "a", "strict": True}}])
    route.refuses("parallel_tool_calls", tools=[TOOL], parallel_tool_calls=False)


def the_rest(route):
    home = "chat.completion_create_params" if route.route == CHAT else "completion_create_params"
    fields = importlib.import_module(f"openai.types.{home}").CompletionCreateParamsStreaming.__annotations__
    for name in fields.keys() - WITH_EFFECT - LABELS.keys():
        route.refuses(name, **{name: REFUSED.get(name, "high")})
    neutral = {"n": 1, "presence_penalty": 0, "logit_bias": {}, "tool_choice": "none", "logprobs": None}
    assert route.text(**LABELS, **neutral) == route.greedy()
    assert route.post(model="another").status_code in (400, 404)
    wrong = {"max_tokens": [], "temperature": -1, "top_p": 2, "seed": 2**70, "stop": [""], "frequency_penalty": 3}
    for name, value in (wrong | {"logit_bias": {str(VOCAB): 1}, "stream": "no", "generation_config": "[]"}).items():
        route.refuses(name, **{name: value})
    for prompt in ("", "\ud83d") if route.route == TEXT else ():
        route.refuses("", prompt=prompt)


def check_all(url, name, model, batching):
    chat, text = (Route(url, name, route, model, batching) for route in (CHAT, TEXT))
    for check in (lengths, sampling, penalties, stops, the_rest):
        check(chat), check(text)
    messages(chat)
    body = {"model": name, "input": words(PROMPT), "max_output_tokens": LENGTH}
    replies = [post(f"{url}/responses", body | {"temperature": x}) for x in (0, 1)]
    greedy, sampled = (reply.json()["output"][0]["content"][0]["text"].strip() for reply in replies)
    assert greedy == chat.greedy() != sampled
    assert post(f"{url}/responses", {"model": name}).status_code == 400

"""The server on our own engine, through the `openai` client and LangChain."""

import contextlib
import io
import re
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
import torch
import uvicorn
from langchain_openai import ChatOpenAI
from support.chats import chat, chat_ids, chat_model, letter_tokenizer
from support.docs import ROOT, blocks_of
from support.requests import CHAT, FILE, Requests, ask, greedy

from lapa2_ext import generate
from lapa2_ext.engine.kv_cache import KVCache
from lapa2_ext.serving.local import app, worker
from lapa2_ext.serving.local.replies import Replier

KEY, MODEL, TOKENIZER = "secret", chat_model(), letter_tokenizer()
HEADERS = {"Authorization": f"Bearer {KEY}"}


@contextlib.contextmanager
def serving(file=None, model=MODEL, cache_tokens=4096):
    routes = app.app_for(Replier(model, TOKENIZER, file or {}, cache_tokens), ["tiny"], [KEY])
    server = uvicorn.Server(uvicorn.Config(routes, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            yield openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client():
    with serving() as client:
        yield client


@pytest.fixture
def plain():
    return MODEL, TOKENIZER, {}


@pytest.fixture(scope="module")
def bot():
    with serving(tomllib.loads(FILE)) as client:
        yield client


class TestRequests(Requests):
    pass


def passes_of(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    return shapes


def test_samples_equal_those_of_generate_whoever_else_is_served():
    model = chat_model()
    cases = [(chat("Rhyme.", "Hi" * i), {"boost": i % 3, "guidance": i % 2}) for i in range(1, 13)]
    options = {"seed": 5, "temperature": 0.7, "top_p": 0.9}
    expected = [
        [
            x.text
            for x in generate(
                model,
                TOKENIZER,
                [messages],
                num_return_sequences=2,
                max_new_tokens=40,
                **options,
                **settings,
            )
        ]
        for messages, settings in cases
    ]
    shapes = passes_of(model)
    with serving(model=model) as client, ThreadPoolExecutor(12) as pool:
        replies = [
            *pool.map(lambda x: ask(client, x[1], x[0], n=2, max_tokens=40, **options), cases)
        ]
    assert [[x.message.content for x in reply.choices] for reply in replies] == expected
    assert max(rows for rows, _ in shapes) > 4
    assert replies[0].usage.prompt_tokens == len(chat_ids(TOKENIZER, cases[0][0]))
    assert replies[0].usage.completion_tokens == 80


def test_a_long_prompt_is_read_in_parts_and_only_once():
    model, messages = chat_model(), chat("Rhyme well. " * 60, "Hi")
    (expected,) = generate(model, TOKENIZER, [messages], do_sample=False, max_new_tokens=10)
    shapes = passes_of(model)
    with serving(model=model) as client:
        text = greedy(client, {}, messages=messages).choices[0].message.content
        assert text == expected.text and max(width for _, width in shapes) == 256
        shapes.clear()
        greedy(client, {}, messages=[*messages, *chat(None, "x", text, "More")[1:]])
    assert sum(width for _, width in shapes) < 60


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_ends_before_its_stop(client, stream):
    options = {"model": "tiny", "prompt": "So", "temperature": 0, "max_tokens": 30}
    whole = client.completions.create(**options).choices[0].text
    reply = client.completions.create(**options, stop=["never there", whole[9:12]], stream=stream)
    choices = [x.choices[0] for x in (reply if stream else [reply])]
    assert "".join(x.text for x in choices) == whole[: whole.index(whole[9:12])]
    assert choices[-1].finish_reason == "stop"


def test_langchain(client):
    llm = ChatOpenAI(
        base_url=str(client.base_url),
        api_key=KEY,
        model="tiny",
        temperature=0,
        max_tokens=10,
        extra_body={"lapa2": {}},
    )
    expected = greedy(client, {}).choices[0].message.content
    assert llm.invoke(CHAT).content == "".join(x.content for x in llm.stream(CHAT)) == expected
    assert [x.id for x in client.models.list()] == ["tiny"]


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"presence_penalty": 0.5}, 400, "presence_penalty"),
        ({"logprobs": True}, 400, "logprobs"),
        ({"max_tokens": 10**6}, 400, "max_tokens"),
        ({"n": 17}, 400, "n:"),
        ({"model": "other"}, 404, "tiny"),
        ({"messages": [{"role": "user", "content": 5}]}, 400, "content"),
        ({"messages": chat(None, "Hi"), "lapa2": {}}, 400, "no system message"),
        ({"messages": chat("R", "a" * 2000)}, 400, "window"),
        ({"messages": chat("R", "a" * 10**6)}, 413, "bytes"),
        (
            {
                "lapa2": {"require": {"test": "json", "when": r"regex:(a|aa)+$"}},
                "messages": chat("R", "a" * 60 + "b"),
            },
            400,
            "took over",
        ),
        (b"{", 400, "the body"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "the body"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_bad_request_gets_its_cause(client, body, status, named):
    given = {"data": body} if isinstance(body, bytes) else {"json": {"messages": CHAT} | body}
    reply = requests.post(f"{client.base_url}chat/completions", headers=HEADERS, **given)
    assert reply.status_code == status and named in reply.json()["error"]["message"]


def test_every_route_but_health_needs_the_key(client):
    assert requests.get(f"{client.base_url}../health").status_code == 200
    for method, path in (("GET", "models"), ("POST", "completions"), ("POST", "chat/completions")):
        reply = requests.request(
            method, f"{client.base_url}{path}", headers={"Authorization": "Bearer x"}
        )
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, 401)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_server_refuses_and_a_hang_up_frees_its_place(monkeypatch, stream):
    model, has_begun, ended, end = (
        chat_model(),
        threading.Event(),
        threading.Event(),
        worker.Worker._end,
    )
    model.lm_head.register_forward_hook(lambda *_: has_begun.set() or time.sleep(0.1))
    monkeypatch.setattr(worker.Worker, "_end", lambda *x: end(*x) or ended.set())
    monkeypatch.setattr(app, "MOST_REPLIES", 1)
    with serving(model=model) as client:
        body = f'{{"prompt": "So", "max_tokens": 1000, "stream": {str(stream).lower()}}}'
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as caller:
            caller.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            assert has_begun.wait(30)
            with pytest.raises(openai.InternalServerError, match=r"503.*busy"):
                greedy(client)
        assert ended.wait(30)
        assert greedy(client.with_options(max_retries=3), max_tokens=1).choices


def test_a_request_that_breaks_the_model_spares_the_others():
    model, bad = chat_model(), TOKENIZER.encode("~")[0]
    texts = ["One", "Two", "a~", "Three"]
    options = {"max_new_tokens": 60, "do_sample": False, "suppress_tokens": [bad]}
    expected = [x.text for x in generate(model, TOKENIZER, texts, **options)]
    model.get_input_embeddings().weight.data[bad] = torch.nan

    def text_for(prompt):
        try:
            return (
                client.completions.create(model="tiny", prompt=prompt, temperature=0, max_tokens=60)
                .choices[0]
                .text
            )
        except openai.BadRequestError as error:
            return "NaN" in str(error)

    with serving({"suppress_tokens": [bad]}, model) as client, ThreadPoolExecutor(4) as pool:
        assert [*pool.map(text_for, texts)] == [*expected[:2], True, expected[3]]


def test_the_cache_stays_within_its_limit(monkeypatch):
    sizes, reserve = [], KVCache.reserve
    monkeypatch.setattr(KVCache, "reserve", lambda x, n: reserve(x, n) or sizes.append(x.blocks))
    with serving(cache_tokens=640) as client, ThreadPoolExecutor(8) as pool:
        chats = [chat(f"{i} " * 40, "Hi") for i in range(40)]
        assert all(pool.map(lambda x: greedy(client, messages=x).choices, chats))
        with pytest.raises(openai.BadRequestError, match="cache holds 640"):
            greedy(client, max_tokens=700)
    assert max(sizes) <= 1.3 * 640 / 16


def test_the_command_serves_a_file_from_another_folder(tmp_path):
    for part in (MODEL, TOKENIZER):
        part.save_pretrained(tmp_path / "tiny")
    (tmp_path / "bot.toml").write_text(f'model = "tiny"{FILE}')
    command = [sys.executable, "-m", "lapa2_ext", "serve", "--config", tmp_path / "bot.toml"]
    command += ["--port", "0", "--api-key", KEY, "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert "our own engine" in server.stderr.readline()
            url = re.search(r"http://127\.0\.0\.1:\S+", server.stderr.readline())[0]
            reply = ask(openai.OpenAI(base_url=url, api_key=KEY))
            assert reply.choices[0].message.content.startswith("Hi,")
        finally:
            server.terminate()


def test_the_walk_of_the_first_page(stand_ins, tmp_path, lapa2, monkeypatch):
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    blocks = blocks_of(ROOT / "docs/quickstart.md")
    (_, *commands), (questions, *_), (shown,), (python,) = (
        [code for kind, code in blocks if kind == x] for x in ("sh", "text", "toml", "python")
    )
    compare, required, *with_the_file, serve = "".join(commands).replace("\\\n", "").splitlines()
    (tmp_path / "questions.txt").write_text("\n".join(questions.splitlines()[:2]))

    def run(command):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello.\n"))
        assert not lapa2(*shlex.split(command)[1:], "--max-new-tokens", "24")[0], command

    run(compare)
    run(required)
    file = tmp_path / "bot.toml"
    file.write_text(file.read_text().replace("# require", "require"))
    assert shown.splitlines()[0] in file.read_text().splitlines()
    for command in with_the_file:
        run(command)
    command = [sys.executable, "-m", "lapa2_ext", *serve.replace("8000", "0").split()[1:]]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("listening")).split()[-1]
            exec(python.replace("http://127.0.0.1:8000/v1", url), names := {})
        finally:
            server.terminate()
    assert len(names["messages"]) == 4 and names["choice"].lapa2["tries"] >= 1

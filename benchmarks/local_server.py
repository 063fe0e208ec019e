"""Our own server's speed against `generate` and `Chat`, and its memory under mixed traffic."""

import argparse
import collections
import contextlib
import json
import random
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import harness
import openai
import psutil
import rule_cases
import runs

import lapa2_ext

SYSTEM = "You are a helpful assistant. Answer in a friendly tone."
ROUNDS = 3


@contextlib.contextmanager
def serving(model: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [
        sys.executable,
        "-m",
        "lapa2_ext",
        "serve",
        model,
        "--engine",
        "lapa2",
        "--dtype",
        "float32",
    ]
    with subprocess.Popen(
        [*command, "--boost", "1", "--port", "0"], stderr=subprocess.PIPE
    ) as server:
        try:
            assert server.stderr is not None
            url = next(x for x in server.stderr if x.startswith(b"listening")).split()[-1].decode()
            yield (
                openai.OpenAI(base_url=url, api_key="none", max_retries=0),
                psutil.Process(server.pid),
            )
        finally:
            server.terminate()


def speeds(client: openai.OpenAI, model: str, tokens: int) -> dict[str, float]:
    """Every round has chats of its own, so that the server finds none of them in its cache."""
    questions = [question for question, _ in rule_cases.load("choosing")["questions"]]
    loaded, seconds = runs.load(model), collections.Counter[str]()
    options: dict[str, Any] = {
        "do_sample": False,
        "min_new_tokens": tokens,
        "max_new_tokens": tokens,
    }

    def ask(messages: Any) -> None:
        body = {"max_tokens": tokens, "extra_body": {"min_tokens": tokens}, "stream": True}
        [*client.chat.completions.create(model=model, messages=messages, temperature=0, **body)]

    for number in range(ROUNDS + 1):
        chats = [
            rule_cases.messages(f"{number}. {SYSTEM}", f"{i}. {questions[i % len(questions)]}")
            for i in range(16)
        ]
        one = rule_cases.messages(f"Round {number}. {SYSTEM}", questions[0])
        with ThreadPoolExecutor(16) as pool:
            calls = {
                "generate": lambda x=chats: lapa2_ext.generate(*loaded, x, **options),
                "16 clients": lambda x=chats: [*pool.map(ask, x)],
                "Chat": lambda x=one: lapa2_ext.Chat(*loaded, x, **options).send(),
                "one client": lambda x=one: ask(x),
            }
            for name, call in calls.items():  # the first round warms up
                seconds[name] += harness.seconds(call, "cpu") * bool(number)
    return {
        "16 clients, against generate": seconds["generate"] / seconds["16 clients"],
        "one client, against Chat": seconds["Chat"] / seconds["one client"],
    }


def traffic(client: openai.OpenAI, server: psutil.Process, requests: int) -> dict[str, Any]:
    """Of five requests, one is bad and one hangs up."""

    def send(number: int) -> str:
        dice = random.Random(number)
        body = {"messages": rule_cases.messages(SYSTEM, f"{number} " * dice.randrange(1, 9))}
        body |= {"max_tokens": dice.randrange(1, 4), "stream": dice.random() < 0.5}
        body["lapa2"] = dice.choice(
            [None, {"boost": 2}, {"never": "a"}, {"require": "json", "tries": 1}]
        )
        if number % 5 == 0:
            body |= dice.choice([{"n": 0}, {"lapa2": {"boost": 1e300, "alpha": 1e300}}, {"x": 1}])
        data = json.dumps(body)
        with socket.create_connection((client.base_url.host, client.base_url.port)) as caller:
            head = f"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n"
            caller.sendall((head + data).encode())
            return (
                "hung up" if number % 5 == 1 else caller.makefile("rb").read().split()[1].decode()
            )

    statuses, sizes = collections.Counter[str](), {}
    with ThreadPoolExecutor(16) as pool:
        for half in (0, 1):
            statuses.update(pool.map(send, range(half * requests // 2, (half + 1) * requests // 2)))
            sizes["MB at the end" if half else "MB halfway"] = server.memory_info().rss / 1e6
    return {**dict(sorted(statuses.items())), **sizes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["speed", "traffic"])
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to rehearse the run")
    options = parser.parse_args()
    with serving(options.model) as (client, server):
        if options.work == "speed":
            harness.Table().add(speeds(client, options.model, 2 if options.quick else 64))
        else:
            harness.Table().add(traffic(client, server, 20 if options.quick else 2000))


if __name__ == "__main__":
    main()

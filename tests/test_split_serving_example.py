"""The example of split serving, against servers that only record what they are sent."""

import asyncio
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

PATH = Path(__file__).parents[1] / "examples" / "split_serving.py"
EXAMPLE = runpy.run_path(str(PATH))
KEY, HANDOVER = "kv_transfer_params", {"do_remote_prefill": True, "remote_block_ids": [[3], [7]]}
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class Mock:
    def __init__(self, answer):
        self.answer, self.status, self.bodies = answer, 200, []
        self.aborted = asyncio.Event()
        application = web.Application()
        application.add_routes(web.post(path, self.handle) for path in (COMPLETIONS, CHAT))
        self.server = Server(application)

    async def handle(self, request):
        self.bodies.append(body := await request.json())
        if not body.get("stream"):
            return web.json_response(self.answer | {"path": request.path}, status=self.status)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: first\n")
        try:
            await asyncio.Event().wait()
        finally:
            self.aborted.set()


def through_proxy(scenario):
    async def run():
        prefiller, decoder = Mock({KEY: HANDOVER}), Mock({"text": "answer"})
        async with prefiller.server, decoder.server, ClientSession() as upstream:
            urls = (f"http://127.0.0.1:{mock.server.port}" for mock in (prefiller, decoder))
            async with Client(Server(EXAMPLE["make_proxy"](upstream, *urls))) as client:
                await asyncio.wait_for(scenario(client, prefiller, decoder), 30)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("path", "text", "limits"),
    [
        (COMPLETIONS, {"prompt": "text"}, {"max_tokens": 9, "min_tokens": 5}),
        (COMPLETIONS, {"prompt": [1, 2, 3], "n": 1}, {}),
        (CHAT, {"messages": [{"role": "user", "content": "text"}]}, {"max_completion_tokens": 9}),
    ],
)
def test_the_decoder_gets_the_request_and_the_handover(path, text, limits):
    async def scenario(client, prefiller, decoder):
        reply = await client.post(path, json=text | limits | {KEY: {"remote_block_ids": [[1]]}})
        assert await reply.json() == {"text": "answer", "path": path}
        assert prefiller.bodies == [text | {"max_tokens": 1, KEY: {"do_remote_decode": True}}]
        assert decoder.bodies == [text | limits | {KEY: HANDOVER}]

    through_proxy(scenario)


@pytest.mark.parametrize(
    "change", [{"prompt": ["a", "b"]}, {"prompt": [[1], [2]]}, {"n": 2}, {"use_beam_search": True}]
)
def test_several_sequences_get_no_handover(change):
    async def scenario(client, prefiller, decoder):
        await client.post(COMPLETIONS, json={"prompt": "text", KEY: HANDOVER} | change)
        assert prefiller.bodies == []
        assert decoder.bodies == [{"prompt": "text", KEY: None} | change]

    through_proxy(scenario)


def test_answers_stream_and_a_client_that_leaves_aborts_its_request():
    async def scenario(client, prefiller, decoder):
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        reply = await client.post(COMPLETIONS, json={"prompt": "text"} | streaming)
        assert reply.content_type == "text/event-stream"
        assert await reply.content.readline() == b"data: first\n"
        assert not streaming.keys() & prefiller.bodies[0].keys()
        reply.close()
        await decoder.aborted.wait()

    through_proxy(scenario)


@pytest.mark.parametrize("failure", ["error", "stopped"])
def test_the_decoder_runs_the_prompt_when_prefill_fails(failure):
    async def scenario(client, prefiller, decoder):
        prefiller.status = 500
        if failure == "stopped":
            await prefiller.server.close()
        assert (await client.post(COMPLETIONS, json={"prompt": "text"})).ok
        assert decoder.bodies == [{"prompt": "text", KEY: None}]

    through_proxy(scenario)


def test_errors_reach_the_client():
    async def scenario(client, prefiller, decoder):
        for body in (b"", b"{", b"[]", b"\xff"):
            assert (await client.post(COMPLETIONS, data=body)).status == 400
        assert prefiller.bodies == decoder.bodies == []
        decoder.status = 404
        assert (await client.post(COMPLETIONS, json={})).status == 404
        await decoder.server.close()
        assert (await client.post(COMPLETIONS, json={})).status == 502

    through_proxy(scenario)


# Stands in for `vllm serve`. It records how it was started, and answers with what it was sent.
FAKE_VLLM = """
import json, os, pathlib, sys
from aiohttp import web

options = dict(x.split("=", 1) for x in sys.argv if "=" in x)
role = json.loads(options["--kv-transfer-config"])["kv_role"]
if options.get("--failing") == role:
    sys.exit(1)
record = {"pid": os.getpid(), "options": options, "variables": dict(os.environ)}
pathlib.Path(f"{role}.json").write_text(json.dumps(record))

async def answer(request):
    sent = await request.json() if request.method == "POST" else {}
    text = f"{role} got {sent.get('kv_transfer_params')}"
    return web.json_response({"kv_transfer_params": role, "choices": [{"text": text}]})

application = web.Application()
application.add_routes([web.get("/health", answer), web.post("/v1/completions", answer)])
web.run_app(application, host=options["--host"], port=int(options["--port"]))
"""


@pytest.fixture
def run_example(tmp_path):
    (tmp_path / "vllm/entrypoints/cli").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    (tmp_path / "vllm/entrypoints/cli/main.py").write_text(FAKE_VLLM)

    def run(*options):
        command = [sys.executable, PATH, *options]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("decode_gpu", ["0", "1"])
def test_it_starts_two_servers_answers_and_stops_them(decode_gpu, run_example, tmp_path):
    done = run_example(f"--decode-gpu={decode_gpu}", "--max-num-seqs=3")
    assert done.returncode == 0, done.stderr
    assert "Answer: 'kv_consumer got kv_producer'" in done.stdout
    ports = set()
    for role, gpu in (("kv_producer", "0"), ("kv_consumer", decode_gpu)):
        pid, options, variables = json.loads((tmp_path / f"{role}.json").read_text()).values()
        assert options["--host"] == variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "127.0.0.1"
        assert (variables["EBBTIDE"], variables["CUDA_VISIBLE_DEVICES"]) == ("1", gpu)
        assert options["--max-num-seqs"] == "3"
        assert ("--kv-cache-memory-bytes" in options) == (decode_gpu == "0")
        assert not Path(f"/proc/{pid}").exists()
        ports |= {options["--port"], variables["VLLM_NIXL_SIDE_CHANNEL_PORT"]}
    assert len(ports) == 4


@pytest.mark.slow
@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
def test_it_stops_if_a_server_fails_to_start(role, run_example):
    done = run_example(f"--failing={role}")
    assert done.returncode == 1
    assert "A server has stopped" in done.stderr

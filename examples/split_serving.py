"""Serves a model with prefill and decode in two vLLM servers, which hand states over with NIXL.

Needs `pip install nixl`. The model is a Hugging Face ID or a folder, or the bundled small Qwen.
Other options go to both servers. Everything listens on 127.0.0.1.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from aiohttp import ClientError, ClientSession, ClientTimeout, TCPConnector, web

BUNDLED = Path(__file__).resolve().parents[1] / "integration" / "models" / "qwen3_5"
HOST = "127.0.0.1"
HANDOVER = "kv_transfer_params"
# Servers that share a GPU can't each measure what is free, so their caches get a fixed size.
SHARED_GPU = ["--kv-cache-memory-bytes=2G", "--gpu-memory-utilization=0.05"]
SHARED_GPU += ["--max-model-len=4096", "--max-num-seqs=8"]


def has_one_sequence(body: dict[str, Any]) -> bool:
    """A handover describes one state, and vLLM would start each of several sequences from it."""
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and not all(isinstance(token, int) for token in prompt)
    return not is_batch and body.get("n") in (None, 1) and not body.get("use_beam_search")


def make_proxy(client: ClientSession, prefill_url: str, decode_url: str) -> web.Application:
    async def prefill(path: str, body: dict[str, Any]) -> object:
        """Where the prompt's state can be fetched. With None, the decoder runs the prompt."""
        dropped = ("stream", "stream_options", "min_tokens", "max_completion_tokens")
        body = {key: value for key, value in body.items() if key not in dropped}
        body |= {"max_tokens": 1, HANDOVER: {"do_remote_decode": True}}
        try:
            async with client.post(prefill_url + path, json=body, raise_for_status=True) as reply:
                return (await reply.json()).get(HANDOVER)
        except ClientError as error:
            print(f"Prefill failed, so the decoder runs this prompt: {error}", file=sys.stderr)
            return None

    async def answer(request: web.Request) -> web.StreamResponse:
        body = None
        with suppress(ValueError):
            body = await request.json()
        if not isinstance(body, dict):
            raise web.HTTPBadRequest(text="The body must be a JSON object.")
        # The handover names a host for the decoder to call, so a client's own is never passed on.
        body[HANDOVER] = await prefill(request.path, body) if has_one_sequence(body) else None
        try:
            reply = await client.post(decode_url + request.path, json=body)
        except ClientError as error:
            raise web.HTTPBadGateway(text=f"The decode server failed: {error}") from None
        async with reply:
            response = web.StreamResponse(status=reply.status)
            response.content_type = reply.content_type
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
        return response

    # Cancelling a handler closes its connection to a server, which then aborts the request.
    proxy = web.Application(handler_args={"handler_cancellation": True})
    proxy.add_routes(web.post(path, answer) for path in ("/v1/completions", "/v1/chat/completions"))
    return proxy


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def vllm_server(
    role: str, gpu: str, options: Sequence[str]
) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """Starts a server without waiting for it, and gives its process and its URL."""
    port, connector = free_port(), {"kv_connector": "NixlConnector", "kv_role": role}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *options]
    command += [f"--kv-transfer-config={json.dumps(connector)}", f"--host={HOST}", f"--port={port}"]
    variables = {"EBBTIDE": "1", "CUDA_VISIBLE_DEVICES": gpu, "UCX_NET_DEVICES": "lo"}
    variables |= {"VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] = HOST
    variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    if version("vllm").startswith("0.35."):  # its connector takes no other layout
        variables["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            yield process, f"http://{HOST}:{port}"
        finally:
            process.terminate()


async def is_healthy(client: ClientSession, url: str) -> bool:
    with suppress(ClientError):
        async with client.get(f"{url}/health") as reply:
            return reply.ok
    return False


async def main(given: argparse.Namespace, options: list[str]) -> None:
    gpus = given.prefill_gpu, given.decode_gpu
    options = [given.model, *(SHARED_GPU if gpus[0] == gpus[1] else []), *options]
    # By default a client stops at 100 connections, and a request after five minutes.
    async with ClientSession(connector=TCPConnector(limit=0), timeout=ClientTimeout()) as client:
        with ExitStack() as servers:
            prefiller, prefill_url = servers.enter_context(
                vllm_server("kv_producer", gpus[0], options)
            )
            decoder, decode_url = servers.enter_context(
                vllm_server("kv_consumer", gpus[1], options)
            )
            for url in (prefill_url, decode_url):
                while not await is_healthy(client, url):
                    if prefiller.poll() is not None or decoder.poll() is not None:
                        sys.exit("A server has stopped. Its log is above.")
                    await asyncio.sleep(0.5)

            runner = web.AppRunner(make_proxy(client, prefill_url, decode_url))
            await runner.setup()
            try:
                await web.TCPSite(runner, HOST, given.port or 0).start()
                url = f"http://{HOST}:{runner.addresses[0][1]}/v1/completions"
                body = {"prompt": given.prompt, "max_tokens": 32, "temperature": 0}
                async with client.post(url, json=body) as reply:
                    if not reply.ok:
                        sys.exit(f"The request failed: {await reply.text()}")
                    print("Answer:", repr((await reply.json())["choices"][0]["text"]), flush=True)
                if given.port:
                    print(f"Serving {url} until Ctrl-C.", flush=True)
                    await asyncio.Event().wait()
            finally:
                await runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=str(BUNDLED))
    parser.add_argument("--prompt", default="The return statement")
    parser.add_argument("--prefill-gpu", default="0", help="its CUDA_VISIBLE_DEVICES")
    parser.add_argument("--decode-gpu", default="0", help="its CUDA_VISIBLE_DEVICES")
    parser.add_argument("--port", type=int, help="keep serving on this port after the first answer")
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*parser.parse_known_args()))

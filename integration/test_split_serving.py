"""A prefill server and a decode server on one GPU, which hand states over with NIXL."""

import importlib.util
import json
import os
import random
import re
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from urllib.error import HTTPError

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from checkpoints import NEMOTRON, QWEN
from ebbtide.parity import models
from ebbtide.parity.records import Sample
from servers import FLAG, SMALL, Server, free_port
from workloads import speculation, text_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="needs the nixl package"),
]

EXAMPLE = Path(__file__).parents[1] / "examples" / "split_serving.py"
CHUNK = 64  # the prefill server's tokens in a step
ANSWER = 24  # tokens: more than a log holds, and too few for a stale state's errors to fade
LONG_ANSWER = 1500
STATE_BYTES = 2**18  # of a layer, in both models
TIMEOUT = 180  # seconds for a reply, which may have to compile kernels

COMMON = [*SMALL, "--max-model-len=2048", '--kernel-config={"enable_jit_warmup": false}']
PREFILL = [f"--max-num-batched-tokens={CHUNK}", "--enable-logging-iteration-details"]
OURS = [FLAG, '--additional-config={"ebbtide": {"require": ["deferred_state"]}}']
STOCK = ["--enforce-eager", "--gdn-prefill-backend=triton"]  # both for a quick start
# The model, its recurrent layers, both servers' options, and then each server's own.
CASES = {
    "qwen3_5-mtp": (QWEN, 3, [speculation("mtp")], OURS, OURS),
    "qwen3_5-uncached-stock_decode": (QWEN, 3, ["--no-enable-prefix-caching"], OURS, STOCK),
    "nemotron_h-mtp-stock_prefill": (NEMOTRON, 4, [speculation("mtp")], STOCK, OURS),
}


def start(log, model, role, options):
    # A slow first step mustn't outlast the prefill server's hold on a request's blocks.
    connector = {"kv_connector": "NixlConnector", "kv_role": role}
    connector["kv_connector_extra_config"] = {"kv_lease_duration": 600}
    options = [*COMMON, *options, f"--kv-transfer-config={json.dumps(connector)}"]
    # TCP works on any machine, and tells the decoder at once that its peer has died.
    variables = {"UCX_TLS": os.environ.get("UCX_TLS", "tcp,cuda_copy"), "UCX_NET_DEVICES": "lo"}
    variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
    variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
    if version("vllm").startswith("0.35."):  # its connector takes no other layout
        variables["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"
    return Server(log, "vllm.entrypoints.cli.main", "serve", model, *options, variables=variables)


def metrics(server):
    families = text_string_to_metric_families(server("/metrics", timeout=TIMEOUT).read().decode())
    return [sample for family in families for sample in family.samples]


def totals(server):
    sums = Counter()
    for sample in metrics(server):
        sums[sample.name.removeprefix("vllm:")] += sample.value
    return sums


def block_size(server):
    (cache,) = (sample for sample in metrics(server) if sample.name == "vllm:cache_config_info")
    return int(cache.labels["block_size"])


class Client:
    """Does a proxy's work, and scores each group of answers against fp32 as it arrives."""

    def __init__(self, model, text, prefiller, decoder):
        self.model, self.text, self.prefiller, self.decoder = model, text, prefiller, decoder
        self.rng, self.errors = random.Random(0), {}

    def prompts(self, lengths):
        starts = [self.rng.randrange(len(self.text) - length) for length in lengths]
        return [self.text[at : at + length] for at, length in zip(starts, lengths, strict=True)]

    def post(self, server, prompt, handover, **options):
        body = {"prompt": prompt, "kv_transfer_params": handover, "ignore_eos": True, **options}
        return server("/v1/completions", body, TIMEOUT)

    def prefill(self, prompt):
        reply = self.post(self.prefiller, prompt, {"do_remote_decode": True}, max_tokens=1)
        return json.load(reply)["kv_transfer_params"]

    def decode(self, prompt, handover=None):
        options = {"max_tokens": ANSWER, "logprobs": 0, "return_token_ids": True}
        reply = self.post(self.decoder, prompt, handover, seed=sum(prompt), **options)
        (answer,) = json.load(reply)["choices"]
        assert len(answer["token_ids"]) == ANSWER
        return Sample(prompt, answer["token_ids"], answer["logprobs"]["token_logprobs"])

    def score(self, name, samples):
        logprobs = torch.tensor([value for sample in samples for value in sample.logprobs])
        errors = self.errors[name] = (logprobs - models.score(self.model, samples)).abs()
        print(f"{name}: mean {errors.mean():.4f}, max {errors.max():.3f}", flush=True)

    def plain(self, name):
        self.score(name, [self.decode(prompt) for prompt in self.prompts([20, 30, 40, 50])])

    def split(self, name, prompts, together=False):
        """Unless `together`, each prompt has the prefill server to itself, and so whole chunks."""
        with ThreadPoolExecutor(8) as pool:
            handovers = (pool.map if together else map)(self.prefill, prompts)
            self.score(name, list(pool.map(self.decode, prompts, handovers)))


def hand_over(client, layers):
    """The prefill server computes all of a prompt but its last token."""
    block = block_size(client.decoder)
    # The servers meet during the first request, and that times out if one is busy compiling.
    groups = {"the first": [2 * CHUNK + 30]}
    groups["a last chunk of one token"] = [CHUNK + 2, 2 * CHUNK + 2] * 4
    groups["whole chunks"] = [CHUNK + 1, 2 * CHUNK + 1] * 2
    # A block ends in the answer, with the decoder's first step, with the prefill, or before it.
    for offset in (-5, 0, 1, 2):
        groups[f"a block {offset:+}"] = [blocks * block + offset for blocks in (1, 1, 1, 2)]
    groups["together"] = [*range(CHUNK - 3, CHUNK + 5), 9, 20, 33, 200]
    prompts = {name: client.prompts(lengths) for name, lengths in groups.items()}
    for name, own in prompts.items():
        client.split(name, own, together=name == "together")

    counts, lengths = totals(client.decoder), [n for own in groups.values() for n in own]
    print({name: n for name, n in counts.items() if re.search("nixl.*_(sum|total)$|_hits_t", name)})
    # With prefix caching, both servers have these prompts' first blocks.
    client.split("again", [*prompts["a block +1"], *prompts["a block +2"]])
    return {
        "every prompt was loaded": counts["external_prefix_cache_hits_total"]
        == sum(lengths) - len(lengths),
        "states crossed": counts["nixl_bytes_transferred_sum"]
        >= len(lengths) * layers * STATE_BYTES,
        "no transfer failed": not counts["nixl_num_failed_transfers_total"],
        "chunks had one token": client.prefiller.log.read_text().count(" 1 context tokens") >= 8,
    }


def abort(client):
    """Clients hang up at once, as their states are loaded, and later, with entries in the log."""
    before, waits = totals(client.decoder), (0, 0, 1, 9)
    for lines, prompt in zip(waits, client.prompts([100] * len(waits)), strict=True):
        handover = client.prefill(prompt)
        with client.post(
            client.decoder, prompt, handover, max_tokens=LONG_ANSWER, stream=True
        ) as r:
            for _ in range(lines):
                assert r.readline()
    client.split("after aborts", client.prompts([30, 50, CHUNK + 2, 100] * 2))
    after = totals(client.decoder)
    tokens = after["generation_tokens_total"] - before["generation_tokens_total"]
    print(f"{tokens:.0f} tokens since the first abort, {after['num_requests_running']} running")
    return {"aborts stop requests": tokens < 2 * LONG_ANSWER and not after["num_requests_running"]}


def lose_prefill_server(client):
    """A request whose blocks are gone may fail, but mustn't hang or be answered wrongly."""
    prompts = client.prompts([100] * 2)
    handovers = [client.prefill(prompt) for prompt in prompts]
    client.prefiller.kill()
    for number, (prompt, handover) in enumerate(zip(prompts, handovers, strict=True)):
        try:
            client.score(f"lost blocks {number}", [client.decode(prompt, handover)])
        except HTTPError as error:
            print(f"lost blocks {number}: {error} {error.read().decode()}", flush=True)
    client.plain("after the loss")


@pytest.mark.parametrize("case", CASES)
def test_states_cross_between_servers(case, tmp_path):
    folder, layers, both, prefill, decode = CASES[case]
    with (
        start(tmp_path / "prefill", folder, "kv_producer", both + prefill + PREFILL) as prefiller,
        start(tmp_path / "decode", folder, "kv_consumer", both + decode) as decoder,
    ):
        model = models.load(str(folder), torch.float32)
        client = Client(model, text_for(folder), prefiller, decoder)
        try:
            prefiller.wait_until_healthy()
            decoder.wait_until_healthy()
            client.plain("no handover")
            checks = hand_over(client, layers) | abort(client)
            lose_prefill_server(client)
        except BaseException:
            for server in (prefiller, decoder):
                log = re.sub(r".*(Iteration\(|200 OK).*\n", "", server.log.read_text())
                print(f"== {server.log}\n{log[-12000:]}")
            raise

    for server, options in ((prefiller, prefill), (decoder, decode)):
        row = re.search(f"deferred state writes +{layers} +ebbtide", server.log.read_text())
        checks[f"the {server.log.name} server's table"] = bool(row) == (options is OURS)
    for name, errors in client.errors.items():
        checks[f"errors of {name}"] = errors.mean() < 0.02 and errors.max() < 0.5
    assert [name for name, passed in checks.items() if not passed] == []


def test_the_example_answers(tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output:
        example = subprocess.Popen(
            [sys.executable, EXAMPLE, *COMMON], stdout=output, stderr=output, start_new_session=True
        )
    try:
        code = example.wait(900)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(example.pid, signal.SIGKILL)
        print(text := log.read_text())
    assert code == 0
    assert len(re.findall("deferred state writes +3 +ebbtide", text)) == 2
    assert "NIXL compatibility check passed" in text
    assert re.search("Answer: .*[a-z]{3}", text)

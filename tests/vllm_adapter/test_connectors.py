"""What KV connectors read under deferred writes, by their real scheduler sides.

The toy workers stand in for the transfers. They keep their pages as they are at the moment when
vLLM lets a connector save, and each page that a connector names is compared with a plain prefill's.
"""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from engine_configs import make_config, mtp
from releases import since_0_36
from test_bookkeeping import CACHES, STEPS, mamba_stays_ours, pairwise  # noqa: F401
from toy_core import BLOCK, MODELS, Engine, small_config
from toy_worker import TOLERANCE, use_numpy_kernels
from vllm.config import KVTransferConfig
from vllm.v1.outputs import KVConnectorOutput

from ebbtide.engines.vllm.state_log import connectors, model_state

pytestmark = pytest.mark.usefixtures("toy_cache")
HANDOVER = {"do_remote_decode": True, "transfer_id": "transfer"}
HISTORY = 3  # of the conv
LAYERS = range(2)  # each has the group of the same index


@pytest.fixture(autouse=True)
def _without_kernels_or_a_store(monkeypatch):
    use_numpy_kernels(monkeypatch)
    client = mock.Mock(**{"return_value.lookup.return_value": SimpleNamespace(hit_length=0)})
    store = "vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store"
    monkeypatch.setattr(f"{store}.scheduler.LookupKeyClient", client)


def transfer(name, role="kv_both", module=None, **options):
    return KVTransferConfig(
        kv_connector=name,
        kv_role=role,
        kv_connector_module_path=module,
        kv_connector_extra_config=options,
    )


class Server(Engine):
    def __init__(self, setup, name, overrides=None, **options):
        config = small_config(setup, **overrides or {})
        role = "kv_producer" if "pipeline" in setup and "Nixl" in name else "kv_both"
        config.kv_transfer_config = transfer(name, role, **options)
        super().__init__(config, blocks=90)
        self.plain = Engine(small_config(setup.partition("-")[0] + "-uncached"))

    def check_page(self, saved, layer, block, texts):
        """In every stage, the block holds the conv history and the state after one of the texts."""

        def is_after(text, conv, state):
            exact_conv, exact = self.plain_page(layer, text)
            error = (state - exact).norm() / exact.norm()
            return torch.allclose(conv[:HISTORY], exact_conv, atol=1e-5) and error < TOLERANCE

        for stage in saved:
            conv, state = (pool[block] for pool in stage[layer])
            assert any(is_after(text, conv, state) for text in texts), (
                "a connector read a stale page"
            )
        self.seen["pages read"] += 1

    def plain_page(self, layer, text):
        worker = self.plain.worker
        self.plain.add(list(text), 1)
        self.plain.finish()
        (request,) = worker.requests.values()
        return [pool[request.blocks[layer][0]] for pool in worker.model.layers[layer].kv_cache]

    def saved(self):
        return [stage.saved for stage in self.worker.stages]

    def run_to_its_end(self, request):
        """Gives the pages as they were in its last step, and the steps' connector metadata."""
        saved, metadata = None, []
        for _ in range(200):
            self.step()
            metadata.append(self.work.kv_connector_metadata)
            if request.request_id in self.work.num_scheduled_tokens:
                saved = self.saved()
            if request.is_finished():
                return saved, metadata
        raise AssertionError("the request never finished")


def hand_over(server, prompt, tokens=1, **sampling):
    """Runs a prompt for a decode server, and gives its request, its pages and its block ids."""
    request = server.add(prompt, tokens, transfer=dict(HANDOVER), sampling=sampling)
    saved, _ = server.run_to_its_end(request)
    if "Nixl" in server.config.kv_transfer_config.kv_connector:
        return request, saved, server.handed_over[request.request_id]["remote_block_ids"]
    while True:
        server.step()
        _, blocks = server.work.kv_connector_metadata.reqs_to_send.get(request.request_id, (0, []))
        if blocks:
            return request, saved, blocks


def check_handover(server, prompt, tokens=1, **sampling):
    request, saved, blocks = hand_over(server, prompt, tokens, **sampling)
    assert request.num_output_tokens == 1
    for layer in LAYERS:
        group = server.worker.cache.kv_cache_groups[layer]
        drafts = group.manager_config.params.num_speculative_blocks
        is_clipped = "Nixl" in server.config.kv_transfer_config.kv_connector
        live = blocks[layer][-1 if is_clipped else -1 - drafts]
        server.check_page(saved, layer, live, [request.prompt_token_ids])


def prompts_that_end_in_a_step(server):
    """A request decodes beside these, so that vLLM cuts their chunks and pads a last token."""
    server.add(server.worker.random_text(2), 60)
    server.step()
    return [server.worker.random_text(length) for length in (6, 10, BLOCK + 1, 2 * BLOCK + 2)]


IN_FOURS = {"long_prefill_token_threshold": 4}
SCHEDULES = ["sync", "async", "async-pipeline2"]
HANDING_OVER = ["NixlConnector", "MooncakeConnector"]
WITH_DRAFT_BLOCKS = [f"{x}-verify-{y}-MooncakeConnector" for x in ("gdn", "mamba") for y in CACHES]


@pytest.mark.slow
@pairwise(MODELS, STEPS, CACHES, SCHEDULES, HANDING_OVER, also=WITH_DRAFT_BLOCKS)
def test_a_prefill_server_hands_over_exact_pages(setup):
    setup, _, name = setup.rpartition("-")
    server = Server(setup, name, IN_FOURS)
    for prompt in prompts_that_end_in_a_step(server):
        check_handover(server, prompt)
    assert server.worker.log is not None
    assert server.seen["pages read"] == 8


@pytest.mark.parametrize("name", HANDING_OVER)
@pytest.mark.parametrize(("length", "sampling"), [(1, {}), (6, {"prompt_logprobs": 0})])
def test_a_request_that_vllm_would_let_decode_is_handed_over_at_once(name, length, sampling):
    server = Server("gdn-async", name)
    check_handover(server, server.worker.random_text(length), 5, **sampling)


@pytest.mark.slow
@pytest.mark.usefixtures("mamba_stays_ours")
@pairwise(
    MODELS, STEPS, CACHES, ["deferred/deferred", "deferred/undeferred", "undeferred/deferred"]
)
def test_a_decode_server_goes_on_from_the_page_that_it_receives(setup):
    """A server that doesn't defer has stock's pages and draft blocks."""
    shared, _, sides = setup.rpartition("-")
    prefill, decode = (Server(f"{shared}-{x}", "NixlConnector", IN_FOURS) for x in sides.split("/"))
    decode.add(decode.worker.random_text(2), 60)
    for prompt in prompts_that_end_in_a_step(prefill):
        sent, (saved,), remote = hand_over(prefill, list(prompt))
        request = decode.add(prompt, 9, transfer=prefill.handed_over[sent.request_id])
        decode.step()
        local = decode.work.kv_connector_metadata.reqs_to_recv[request.request_id].local_block_ids
        for layer in LAYERS:
            for pool, source in zip(
                decode.worker.model.layers[layer].kv_cache, saved[layer], strict=True
            ):
                pool[local[layer][-1]] = source[remote[layer][-1]]
        decode.step(received=KVConnectorOutput(finished_recving={request.request_id}))
        decode.run_to_its_end(request)
    assert decode.seen["hits"] == 4


def offloaded(metadata):
    for job in metadata.store_jobs.values():
        blocks = iter(job.src_spec.block_ids)
        for layer, size in zip(LAYERS, job.src_spec.group_sizes, strict=False):
            yield from ((layer, int(block), None) for block in itertools.islice(blocks, size))


def put_in_mooncake(metadata):
    for request in metadata.requests:
        for put in request.boundary_puts or ():
            yield put.group_id, put.block_id, put.num_tokens


STORES = {
    "OffloadingConnector": ({"cpu_bytes_to_use": 2**24, "offload_prompt_only": False}, offloaded),
    "MooncakeStoreConnector": ({"save_decode_cache": True}, put_in_mooncake),
}


def check_stores(setup, name):
    options, reads = STORES[name]
    server = Server(setup, name, IN_FOURS | {"prefix_cache_retention_interval": None}, **options)
    for length in (BLOCK - 3, BLOCK + 1, 2 * BLOCK):
        request = server.add(server.worker.random_text(length), BLOCK + 4)
        while server.scheduler.has_unfinished_requests() or server.scheduler.finished_req_ids:
            server.step(lambda drafts: min(drafts, 2))
            text = server.worker.texts[request.request_id]
            for layer, block, tokens in reads(server.work.kv_connector_metadata):
                ends = [tokens] if tokens else range(BLOCK, len(text) + 1, BLOCK)
                server.check_page(server.saved(), layer, block, [text[:end] for end in ends])
    assert server.worker.log is not None
    return server.seen["pages read"]


@pytest.mark.slow
@pairwise(MODELS, ["decode", "verify", "decode-pipeline2"], ["sync", "async"], STORES)
def test_a_store_gets_exact_blocks(setup):
    setup, _, name = setup.rpartition("-")
    assert check_stores(setup, name) >= 4


@pytest.fixture
def late_commits(monkeypatch):
    """Ends each step where vLLM's own hook is, after connectors have saved."""
    state = model_state.DeferringModelState
    end_step, postprocess = state.end_step, state.postprocess_state
    monkeypatch.setattr(state, "end_step", lambda self, sampled: None)

    def late(self, requests, sampled, computed):
        self._computed = computed.index_add(0, requests, -sampled.clamp(min=1))
        end_step(self, sampled), postprocess(self, requests, sampled, computed)

    monkeypatch.setattr(state, "postprocess_state", late)


@pytest.mark.usefixtures("late_commits")
def test_a_commit_after_the_save_is_caught():
    with pytest.raises(AssertionError, match="a stale page"):
        check_stores("gdn-sync", "MooncakeStoreConnector")
    server = Server("gdn-uncached", "NixlConnector", IN_FOURS)
    with pytest.raises(AssertionError, match="a stale page"):
        check_handover(server, prompts_that_end_in_a_step(server)[0])


def test_mooncake_keeps_the_draft_blocks_that_a_stock_peer_counts_on():
    def blocks(setup, name):
        return [len(own) for own in hand_over(Server(setup, name), [1, 2, 3])[2]]

    stock = blocks("gdn-verify-undeferred", "MooncakeConnector")
    assert blocks("gdn-verify", "MooncakeConnector") == stock == [4, 4, 1]


NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
OFFLOADING = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
BOTH_WAYS = NIXL | {"kv_connector_extra_config": {"bidirectional_kv_xfer": True}}
NESTED = {
    "kv_connector": "MultiConnector",
    "kv_connector_extra_config": {"connectors": [BOTH_WAYS]},
}
LMCACHE = "lmcache.integration.vllm.lmcache_mp_connector"
RULES = [
    (None, None),
    (KVTransferConfig(), None),
    (transfer("NixlPushConnector"), None),
    (transfer("LMCacheMPConnector", module=LMCACHE), None),
    (transfer("MultiConnector", connectors=[NIXL, OFFLOADING]), None),
    (transfer("MooncakeConnector", "kv_consumer", transfer_mode="layerwise"), None),
    (transfer("MooncakeConnector", transfer_mode="layerwise"), "MooncakeConnector sends layerwise"),
    (transfer("NixlConnector", bidirectional_kv_xfer="false"), "with bidirectional_kv_xfer"),
    (transfer("MultiConnector", connectors=[OFFLOADING, NESTED]), "NixlConnector reads live"),
    (transfer("LMCacheConnectorV1"), "LMCacheConnectorV1 is unknown"),
    (transfer("NixlConnector", module="mine"), "NixlConnector from mine is unknown"),
    (transfer("MultiConnector", module="mine", connectors=[]), "MultiConnector is unknown"),
]


@pytest.mark.parametrize(("given", "reason"), RULES)
def test_the_table_names_a_connector_that_may_read_live_states(given, reason):
    config = make_config()
    config.kv_transfer_config = given
    found = connectors.fallback_reason(config)
    assert reason in found if reason else found is None


@pytest.mark.parametrize(
    ("name", "defers"), [("OffloadingConnector", False), ("NixlConnector", True)]
)
def test_drafts_in_a_pipeline_rule_out_a_store(name, defers):
    config = make_config(speculative_config=mtp())
    config.kv_transfer_config = transfer(name)
    assert connectors.fallback_reason(config) is None
    config.parallel_config.pipeline_parallel_size = 2
    assert (connectors.fallback_reason(config) is None) == defers


@since_0_36
def test_every_known_name_is_one_of_vllms():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    known = connectors.NIXL + connectors.MOONCAKE + connectors.STORES + connectors.BENCHMARKS
    assert set(known) <= KVConnectorFactory._registry.keys()

"""The start-up table's way from the engine core to the API server's /metrics."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from engine_configs import UNKNOWN_CONNECTOR, make_config
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families
from test_deferral import Planner
from vllm.v1.engine.core_client import AsyncMPClient

pytestmark = pytest.mark.usefixtures("single_rank")


def start_server(config, cores):
    """What vLLM's API server does first, with a client whose calls reach these engine cores."""

    class Client(AsyncMPClient):
        def __init__(self):
            self.vllm_config, self.engine_ranks_managed = config, list(range(len(cores)))
            self.core_engines, self.core_engine = cores, cores[0]

        async def _call_utility_async(self, method, *, engine):
            return json.loads(json.dumps(getattr(engine, method)()))

    for core in cores:
        core.get_supported_tasks = lambda: ["generate"]
    assert asyncio.run(Client().get_supported_tasks_async()) == ["generate"]


def scrape(model, name):
    families = text_string_to_metric_families(generate_latest().decode())
    samples = (x for family in families for x in family.samples if x.name == f"ebbtide:{name}")
    return [x for x in samples if x.labels["model_name"] == model]


def test_each_engine_shows_what_serves_it_and_its_log(tmp_path, log):
    model, cores = 'a "name"\n\\ {with} marks', []
    for transfer in (None, UNKNOWN_CONNECTOR):
        planner = Planner("qwen3.5-9b", tmp_path, served_model_name=model)
        planner.config.kv_transfer_config = transfer
        with planner.planning() as core:
            cores.append(core)
    start_server(planner.config, [*cores, SimpleNamespace()])

    rows = [x for x in scrape(model, "layers") if x.labels["setting"] == "deferred_state"]
    assert [(x.labels["engine"], x.labels["served_by"], x.value) for x in rows] == [
        ("0", "ebbtide", 24),
        ("1", "off", 24),
    ]
    assert "ExampleConnector is unknown" in rows[1].labels["reason"]
    assert [round(x.value / 2**20) for x in scrape(model, "log_bytes")] == [75, 0]
    assert [x.value for x in scrape(model, "log_tokens")] == [16, 0]
    assert "engine 2 has no table" in log[-1]


def test_an_unselected_server_shows_nothing():
    make_config(attention_backend="ebbtide")  # which attaches the patches
    start_server(make_config(served_model_name="stock"), [SimpleNamespace()])
    assert not scrape("stock", "layers")

from prometheus_client.parser import text_string_to_metric_families

from tests.support import DATA, reply_ids
from tests.web.harness import run_server

MIXTURE = {"model": DATA / "granitemoe.gguf", "boundaries": [2]}


async def scrape(server):
    async with server.http.get("/metrics") as response:
        assert (response.status, response.content_type) == (200, "text/plain")
        families = text_string_to_metric_families(await response.text())
    return {
        (sample.name.removeprefix("layershift_"), *sorted(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
    }


async def test_the_metrics_are_the_status_of_their_own_server():
    async with (
        run_server(**MIXTURE, expert_store="disk", expert_cache="400k") as server,
        run_server(**MIXTURE) as idle,
    ):
        await reply_ids(server.engine, range(10, 20))
        found, experts = await scrape(server), server.engine.status()["experts"]
        unused = await scrape(idle)
    for name, key in (
        ("hits_total", "hits"),
        ("misses_total", "misses"),
        ("reads_total", "reads"),
        ("read_bytes_total", "bytes_read"),
        ("hit_ratio", "hit_rate"),
        ("cache_bytes", "cache_bytes"),
    ):
        assert found[f"expert_{name}",] == experts[key] > 0
    for layer, counts in zip(experts["layers"], experts["heat"], strict=True):
        labels = [(("expert", str(e)), ("layer", str(layer))) for e in range(len(counts))]
        assert [found["expert_heat_total", *each] for each in labels] == counts
        assert any(counts)
    assert unused["expert_misses_total",] == 0
    assert ("expert_hit_ratio",) not in unused


async def test_a_dense_model_has_no_expert_metrics(server):
    assert not [name for name, *_ in await scrape(server) if name.startswith("expert")]
    accept = {"Accept": "application/openmetrics-text; version=1.0.0"}
    async with server.http.get("/metrics", headers=accept) as response:
        assert (await response.text()).endswith("# EOF\n")


async def test_there_are_none_while_loading():
    async with run_server(start=False) as server:
        assert (await server.get("/metrics"))[0] == 503

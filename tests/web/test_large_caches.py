"""What a page costs must not grow with the cache, nor hold up a query."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tunefarm
from tests.support.api import send
from tests.support.entries import store_entries
from tests.support.farms import Rig
from tests.support.kernels import made_up_target
from tests.support.programs import until
from tunefarm_tracker.access.listening import Listeners
from tunefarm_tracker.store import schema
from tunefarm_tracker.store.queries import listings
from tunefarm_tracker.store.tables import entries
from tunefarm_tracker.web import cache_search

TARGET = made_up_target()
WORKLOADS = [tunefarm.matmul(rows, 1000, 999) for rows in range(2, 122)]


@pytest.fixture
def filled(rig):
    rig.write(store_entries, WORKLOADS, TARGET)
    rig.add_puppet()
    return rig


def page(rig, path):
    answer = send(rig, "GET", path)
    assert answer.status == 200
    return answer.body.decode()


def rows_in(rig, path):
    """Follows the pages, and gives each listed workload's number of rows."""
    found = []
    while path:
        found += map(int, re.findall(r'"Download matmul (\d+)', text := page(rig, path)))
        path = "".join(re.findall(r'href="([^"]*)">More kernels', text)).replace("&amp;", "&")
    return found


def test_pages_read_only_the_entries_that_they_show_and_a_search_only_the_new_ones(filled, monkeypatch):
    read = []
    for module, name in ((entries, "read_problem"), (cache_search, "workload_from_spec")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda row, real=real: read.append(row) or real(row))
    assert "120 tuned" in page(filled, "/cache") and len(read) == 50
    assert rows_in(filled, "/cache") == rows_in(filled, "/cache?q=MATMUL+999") == list(range(121, 1, -1))
    filled.write(store_entries, [WORKLOADS[0], tunefarm.matmul(1000, 7, 7)], TARGET)
    read.clear()
    assert rows_in(filled, "/cache?q=7") == [1000, 7] and len(read) == 2 + 2
    assert rows_in(filled, "/cache?q=1000")[:3] == rows_in(filled, "/cache")[:3] == [1000, 2, 121]
    filled.admin.remove_entry(WORKLOADS[5], TARGET.name)
    assert "1 of 120 tuned" in page(filled, "/cache?q=7")


def test_a_search_that_runs_out_of_time_says_so_and_the_next_goes_on(filled, monkeypatch):
    monkeypatch.setattr(cache_search, "PATIENCE_S", 0)
    monkeypatch.setattr(cache_search, "_AT_ONCE", 50)
    filled.write(lambda connection: connection.execute(schema.entries.update().values(updated_unix_s=1)).close())
    for searched in (50, 100):
        text = page(filled, "/cache?q=bmm")
        assert f"Searched {searched} of 120" in text and 'id="live"' in text and "Nothing matches" not in text
    assert "120 of 120 tuned" in (text := page(filled, "/cache?q=matmul")) and 'id="live"' not in text


def test_a_problem_with_several_entries_is_listed_once(store_url, compiled_once):
    def copy(connection):
        rows = [dict(row) for row in connection.execute(schema.entries.select()).mappings()]
        connection.execute(schema.entries.update().values(slot="a"))
        connection.execute(schema.entries.insert(), [row | {"slot": "b"} for row in rows])

    with contextlib.closing(Rig(store_url, Listeners(http="127.0.0.1:0"))) as rig:
        rig.write(store_entries, WORKLOADS[:60], TARGET)
        rig.write(copy)
        assert rows_in(rig, "/cache") == rows_in(rig, "/cache?q=matmul") == list(range(61, 1, -1))
        assert TARGET.name in page(rig, "/roofline")


def test_a_query_does_not_wait_behind_slow_pages(filled, monkeypatch):
    entered, release = [], threading.Event()
    monkeypatch.setattr(listings, "tuned_targets", lambda _: entered.append(1) or (release.wait(120) and []))
    with ThreadPoolExecutor(6) as threads:
        try:
            pages = [threads.submit(page, filled, "/roofline") for _ in range(6)]
            until(lambda: entered)
            assert [filled.farm.query(one).match for one in WORKLOADS[:20]] == ["exact"] * 20
        finally:
            release.set()
    assert all(one.result() for one in pages)

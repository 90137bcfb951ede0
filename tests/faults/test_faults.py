"""The fault benchmark's short form: each kind of fault once."""

from benchmarks import faults


def test_nothing_is_lost_or_counted_twice(store_url, tmp_path, request):
    postgres = request.getfixturevalue("postgres") if store_url.startswith("postgresql") else None
    done, wrong = faults.run(tmp_path, postgres, faults=7, seed=0)
    assert {name: found for name, found in wrong.items() if found} == {}, "".join(map(str, wrong["tracebacks"]))
    assert list(done.values())[:7] == [1] * 7
    assert done["acknowledged to agents"] > 7

"""The fault benchmark's short form: each kind of fault once."""

from benchmarks import faults


def test_nothing_is_lost_or_counted_twice(store_url, tmp_path, request):
    postgres = request.getfixturevalue("postgres") if store_url.startswith("postgresql") else None
    kinds = faults.mix(postgres)
    done, wrong = faults.run(tmp_path, postgres, faults=len(kinds), seed=0)
    assert {name: found for name, found in wrong.items() if found} == {}, "".join(map(str, wrong["tracebacks"]))
    assert [done[kind.replace("_", " ")] for kind in kinds] == [1] * len(kinds)
    assert done["acknowledged to agents"] > len(kinds)

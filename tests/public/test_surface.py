from tests.public.surface import recorded, surface


def test_nothing_public_has_gone_and_nothing_has_become_public_by_accident():
    now, before = surface(), recorded()
    assert sorted(before - now) == [], "programs rely on these"
    assert sorted(now - before) == [], "if these are to last, run `python -m tests.public.surface`"

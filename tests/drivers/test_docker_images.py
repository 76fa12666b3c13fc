import asyncio
from dataclasses import replace

import pytest

from orlop.agent.drivers.docker import images
from orlop.model.errors import CouldNotStart, Unavailable
from orlop.model.spec import RegistryLogin
from tests.drivers.contract import chunks, finish, text_of, unique
from tests.drivers.docker_fixtures import OnBothEngines, ThroughProxy, eventually
from tests.lab import LOGIN, Image

PULL = "POST /images/create"


@pytest.fixture(scope="module")
def private_registry(engine_lab):
    engine_lab.start_private_registry()
    return engine_lab.private_registry


@pytest.fixture
def new_image(lab):
    return lambda: lab.push(f"{unique('image')}:1")


def has(host, image):
    return bool(host.docker("image", "inspect", "--format={{.Id}}", image, check=False))


class TestSharing(ThroughProxy):
    async def test_one_pull_for_each_image_and_all_at_once(self, driver, task, proxy, new_image):
        gate = proxy.hold(PULL)
        wanted = [new_image(), new_image()]
        preparing = [asyncio.create_task(driver.prepare(task("", image=name))) for name in wanted * 5]
        await eventually(lambda: len(proxy.seen(PULL)) == 2, "both pulls to be under way")
        preparing.pop(0).cancel()  # It is the one that began the pull.
        gate.set()
        await asyncio.gather(*preparing)
        await driver.prepare(task("", image=wanted[0]))
        assert sorted(request.query["fromImage"] for request in proxy.seen(PULL)) == sorted(wanted)

    async def test_a_pull_that_all_gave_up_on_does_not_hold_up_the_next(self, driver, task, proxy, new_image):
        proxy.hold(PULL)
        launch = task("", image=new_image())
        preparing = asyncio.create_task(driver.prepare(launch))
        await eventually(lambda: proxy.seen(PULL), "the pull")
        preparing.cancel()
        await asyncio.wait([preparing])
        proxy.hooks.clear()
        await asyncio.wait_for(driver.prepare(launch), 60)

    @pytest.mark.parametrize(
        ("last_line", "message"),
        [
            ({"errorDetail": {"message": "write /x: no space left on device"}}, "disk is full.*Free some"),
            ({"status": "Downloading"}, "does not have it"),
        ],
    )
    async def test_a_failure_inside_a_200_fails_all_and_is_tried_afresh(
        self, driver, task, proxy, new_image, last_line, message
    ):
        proxy.answer(PULL, {"status": "Pulling"}, last_line)
        launch = task("", image=new_image())
        for failure in await asyncio.gather(
            *(driver.prepare(launch) for _ in range(3)), return_exceptions=True
        ):
            with pytest.raises(CouldNotStart, match=message):
                raise failure
        proxy.hooks.clear()
        await driver.prepare(launch)
        assert len(proxy.seen(PULL)) == 2

    async def test_always_pulls_once_for_tasks_together_and_not_for_a_restart(self, driver, task, proxy, lab):
        name = f"{unique('image')}:1"
        await driver.prepare(task("", image=lab.push(name, {"version": "old"})))
        image = lab.push(name, {"version": "new"})
        launches = [task("cat /version", image=image, pull="always") for _ in range(2)]
        await asyncio.gather(*(finish(driver, launch) for launch in launches))
        await finish(driver, launches[0])
        assert await text_of(driver, launches[0]) == "newnew"
        assert len(proxy.seen(PULL)) == 2

    async def test_a_name_with_no_tag_pulls_only_latest(self, driver, task, lab, host):
        name = unique("image")
        other, latest = lab.push(f"{name}:1"), lab.push(f"{name}:latest")
        await finish(driver, task("true", image=latest.removesuffix(":latest")))
        assert has(host, latest) and not has(host, other)


class TestFetching(OnBothEngines):
    async def test_what_cannot_be_had_is_explained(self, driver, task, lab, new_image):
        cases = [
            (
                {"image": f"{lab.registry}/absent:1"},
                "absent:1: the registry has no such image.*Check its name",
            ),
            ({"image": f"{lab.hub.address}:5999/x:1"}, "the registry cannot be reached"),
            ({"image": f"{lab.registry}/Upper?x=1"}, "not a valid name"),
            ({"image": "../containers"}, "not a valid name"),
            ({"image": new_image(), "pull": "never"}, "pull policy is `never`"),
            ({"image": new_image(), "platform": "linux/s390x"}, "not built for this platform"),
        ]
        for changes, message in cases:
            with pytest.raises(CouldNotStart, match=message):
                await driver.prepare(task("", **changes))

    async def test_a_private_image_needs_its_login(self, driver, task, lab, new_image, private_registry):
        launch = task("", image=new_image().replace(lab.registry, private_registry))
        for login in (None, RegistryLogin(LOGIN[0], "wrong horse")):
            with pytest.raises(CouldNotStart, match=r"refused the login.*docker login") as refusal:
                await driver.prepare(replace(launch, login=login))
            assert "horse" not in str(refusal.value)
        await driver.prepare(replace(launch, login=RegistryLogin(*LOGIN)))

    async def test_a_blob_is_loaded_once_and_its_failure_is_its_own(self, open_driver, site, task):
        image, asked = Image(f"{unique('built')}:1", {"note": "built"}), []

        async def fetch_blob(digest):
            asked.append(digest)
            async for chunk in chunks(image.archive()):
                yield chunk
                if len(asked) == 1:
                    raise Unavailable("the server went away")

        driver = await open_driver(replace(site, fetch_blob=fetch_blob))
        launch = task("cat /note", image=image.name, image_blob="abc", pull="always")
        with pytest.raises(Unavailable, match="the server went away"):
            await driver.prepare(launch)
        await asyncio.gather(driver.prepare(launch), driver.prepare(launch))
        await finish(driver, launch)
        assert (await text_of(driver, launch), asked) == ("built", ["abc", "abc"])

    async def test_prune_removes_only_what_we_fetched_and_nobody_has_used_for_a_while(
        self, open_driver, site, task, host, new_image, monkeypatch
    ):
        unused, wanted, in_container, theirs, retagged = everything = [new_image() for _ in range(5)]
        host.docker("pull", theirs)
        first = await open_driver(site)
        for image in everything:
            await first.prepare(task("", image=image, pull="always"))
        await finish(first, task("true", image=in_container))
        host.docker("tag", retagged, own_tag := f"{retagged}-mine")
        await first.prune(())
        assert has(host, unused)
        await first.close()

        monkeypatch.setattr(images, "KEEP_UNUSED_S", 0)
        await (await open_driver(site)).prune([wanted])
        remaining = [image for image in (*everything, own_tag) if has(host, image)]
        assert remaining == [wanted, in_container, theirs, own_tag]

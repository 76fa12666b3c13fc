"""The log's files, and a full disk."""

import os
import signal
import subprocess

import pytest

from orlop.agent.drivers.base import Exit
from orlop.agent.drivers.process.keeper.logs import LogWriter
from orlop.agent.drivers.process.logs import LogReader
from orlop.model.container import ContainerOptions
from orlop.model.errors import Unavailable
from tests.drivers.contract import IDLE, finish, log_of, printed, run, surveyed, text_of
from tests.drivers.test_process import ProcessFixtures, eventually, has_keeper


def rest(reader):
    lines = []
    while (more := reader.read(0)) is not None:
        lines += more
    return lines


def test_any_bytes_come_back_as_written_however_they_were_cut(tmp_path):
    data = b"\n\n%d %b\r\n1 2 F x\n" + bytes(range(256)) + b"y" * 40_000 + b"\nno end"
    writer = LogWriter(str(tmp_path), 1000, 100)
    for at in range(0, len(data), 7):
        writer.write(1, data[at : at + 7])
    writer.flush(1)
    lines = rest(LogReader(tmp_path))
    assert b"".join(line.data for line in lines) == data
    assert [line.time_ns for line in lines] == sorted({line.time_ns for line in lines})


@pytest.mark.parametrize("count", [0, 1, 12_345, 29_999, 30_000, 30_001])
def test_a_tail_may_span_blocks_and_files(tmp_path, count):
    lines = [b"%d\n" % number for number in range(30_000)]
    LogWriter(str(tmp_path), 400_000, 9).write(1, b"".join(lines))
    reader = LogReader(tmp_path)
    reader.seek_tail(count)
    assert [line.data for line in rest(reader)] == lines[max(0, len(lines) - count) :]


def test_a_reader_whose_file_is_rotated_away_goes_on_with_the_oldest_left(tmp_path):
    writer, reader = LogWriter(str(tmp_path), 1, 2), LogReader(tmp_path)
    writer.write(1, b"a\n")
    assert [line.data for line in rest(reader)] == [b"a\n"]
    writer.write(1, b"b\nc\nd\n")
    assert [line.data for line in rest(reader)] == [b"c\n", b"d\n"]


class TestRotation(ProcessFixtures):
    async def test_the_log_stays_within_its_options_and_keeps_the_latest(self, driver, task, site):
        launch = task("seq 5000", container=ContainerOptions(log_options={"max-size": "2k", "max-file": "2"}))
        await finish(driver, launch)
        sizes = [path.stat().st_size for path in (site.directory / "tasks" / launch.task_id).glob("log.*")]
        assert len(sizes) == 2 and max(sizes) <= 2048
        kept = [int(line.data) for line in await log_of(driver, launch)]
        assert kept == list(range(kept[0], 5001))


@pytest.mark.slow
class TestFullDisk(ProcessFixtures):
    @pytest.fixture
    def small_disk(self, site):
        mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", site.directory]
        if subprocess.run(mount, capture_output=True).returncode:
            pytest.skip("needs the right to mount a tmpfs")
        yield site.directory
        subprocess.run(["umount", "--lazy", site.directory], check=True)

    async def test_a_task_runs_on_and_its_code_is_kept(self, small_disk, open_driver, site, task):
        first, launch = await open_driver(site), task("seq 200000; exit 5")
        assert await finish(first, launch) == Exit(5)
        with pytest.raises(Unavailable, match="No space left"):
            await run(first, task("true"))
        await first.close()
        await eventually(lambda: not has_keeper(small_disk), "the keeper to exit")
        second = await open_driver(site)
        assert [found.exit for found in (await surveyed(second)).values()] == [Exit(5)]
        kept = [int(line.data) for line in await log_of(second, launch) if line.stream == 1]
        assert kept[:100] == list(range(1, 101)) and kept[-1] < 200_000

    async def test_the_log_says_what_it_lost_once_there_is_room(self, small_disk, driver, task, tmp_path):
        (small_disk / "filler").write_bytes(bytes(200_000))
        launch = task(f"trap 'echo back' USR1; seq 100000; : > {tmp_path}/flooded; {IDLE}")
        started = await run(driver, launch)
        await eventually((tmp_path / "flooded").exists, "the flood")
        subprocess.run(["mount", "-o", "remount,size=8m", small_disk], check=True)
        os.kill(started.pid, signal.SIGUSR1)
        await printed(driver, launch, "back")
        await driver.stop(launch.task_id, "", 0)
        assert "lines of output were dropped" in await text_of(driver, launch)

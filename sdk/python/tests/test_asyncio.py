"""What is particular to the asyncio client."""

import asyncio
import inspect

import pytest

import vmtool


@pytest.fixture(scope="module")
async def sandbox():
    async with vmtool.AsyncSandbox() as shared:
        yield shared


@pytest.mark.parametrize("name", ["Sandbox", "Commands", "Files", "CommandHandle"])
def test_both_clients_have_the_same_methods(name):
    def methods(kind):
        public = {name: member for name, member in inspect.getmembers(kind) if not name.startswith("_")}
        return {
            name: callable(member) and list(inspect.signature(member).parameters) for name, member in public.items()
        }

    assert methods(getattr(vmtool, name)) == methods(getattr(vmtool, f"Async{name}"))


async def test_calls_overlap_and_callbacks_are_awaited(sandbox):
    async def release(text):
        await sandbox.files.write("/tmp/released", text)

    waiting = sandbox.commands.run("until test -s /tmp/released; do sleep 0.1; done; cat /tmp/released", timeout=300)
    results = await asyncio.gather(waiting, sandbox.commands.run("echo go", on_stdout=release))
    assert [result.stdout for result in results] == ["go\n", "go\n"]


async def test_cancelling_a_task_kills_its_command(sandbox):
    started = asyncio.Event()
    script = "echo $$ > /tmp/cancelled; echo up; exec sleep 6000"
    task = asyncio.create_task(sandbox.commands.run(script, on_stdout=lambda _: started.set()))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    ended = await sandbox.commands.run("while kill -0 $(cat /tmp/cancelled); do sleep 0.1; done", timeout=120)
    assert ended.exit_code == 0


async def test_output_and_files_are_streamed(sandbox, tmp_path):
    handle = await sandbox.commands.run("rev", background=True, stdin=True)
    await handle.send_stdin("abc\n")
    await handle.close_stdin()
    assert [chunk async for chunk in handle] == [("stdout", b"cba\n")]
    await sandbox.files.write("streamed/file", [b"x" * 300_000] * 3)
    assert sum([len(piece) async for piece in await sandbox.files.read("streamed/file", "stream")]) == 900_000
    await sandbox.files.download_folder("streamed", tmp_path)
    assert (tmp_path / "file").stat().st_size == 900_000

"""Commands, through the blocking client."""

import hashlib
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import vmtool


def test_the_streams_are_apart_and_exact(sandbox):
    result = sandbox.commands.run(r"printf 'out\377'; printf err >&2")
    assert (result.stdout_bytes, result.stdout, result.stderr, result.exit_code) == (b"out\xff", "out\ufffd", "err", 0)
    assert sandbox.commands.run("echo 1; echo 2 >&2; echo 3", merge_stderr=True).stdout == "1\n2\n3\n"


def test_a_list_is_run_without_a_shell(sandbox):
    assert sandbox.commands.run(["printf", "%s|", "$HOME", "a b", "", "*"]).stdout == "$HOME|a b||*|"


def test_a_failure_raises_unless_it_is_expected(sandbox):
    with pytest.raises(vmtool.CommandExitException, match=r"code 3.*\\x1b") as raised:
        sandbox.commands.run(r"printf '\e[2J' >&2; exit 3")
    assert raised.value.exit_code == 3
    missing = sandbox.commands.run(["no-such-program"], check=False)
    assert (missing.exit_code, missing.start_failure) == (127, "not-found")
    assert sandbox.commands.run("no-such-program", check=False).start_failure is None


def test_a_timeout_is_not_exit_code_124(sandbox):
    assert not sandbox.commands.run("exit 124", check=False, timeout=600).timed_out
    with pytest.raises(vmtool.TimeoutException) as raised:
        sandbox.commands.run("sleep 6001 & sleep 6001", timeout=1, check=False)
    assert raised.value.result.timed_out
    assert sandbox.commands.run("pgrep -f 'sleep 600[1]'", check=False).exit_code == 1


def test_the_folder_the_variables_and_the_user_apply_to_one_command(sandbox):
    sandbox.files.make_dir("cwd/in ner")
    script = 'echo "${PWD##*/} $GREETING $(id -un)"'
    assert (
        sandbox.commands.run(script, cwd="cwd/in ner", envs={"GREETING": "hi"}, user="root").stdout
        == "in ner hi root\n"
    )
    assert sandbox.commands.run("echo $GREETING; id -u").stdout.split() != ["hi", "0"]
    assert sandbox.commands.run("id -u", user="4321", cwd="/").stdout == "4321\n"
    with pytest.raises(vmtool.UnknownUserException, match="no user nobody-here"):
        sandbox.commands.run("true", user="nobody-here")
    with pytest.raises(vmtool.NotFoundException, match="missing-folder"):
        sandbox.commands.run("true", cwd="missing-folder")


def test_input_and_output_larger_than_every_buffer_flow_at_once(sandbox):
    data = random.Random(1).randbytes(10 << 20)
    pieces = []
    result = sandbox.commands.run("tee >(sha256sum >&2)", stdin=data, on_stderr=pieces.append)
    assert result.stdout_bytes == data
    assert "".join(pieces).startswith(hashlib.sha256(data).hexdigest())


def test_input_is_empty_by_default_and_need_not_be_read(sandbox):
    assert sandbox.commands.run("cat").stdout == ""
    assert sandbox.commands.run("head -c 2", stdin=iter(lambda: b"y" * 65536, None)).stdout == "yy"


def test_only_the_end_of_long_output_is_kept(sandbox):
    result = sandbox.commands.run("seq 100000", max_output=7)
    assert (result.stdout, result.truncated) == ("100000\n", True)


def test_a_callback_gets_whole_characters(sandbox):
    pieces = []
    sandbox.commands.run(r"printf '\303'; sleep 0.2; printf '\251'", on_stdout=pieces.append)
    assert pieces == ["é"]


def test_a_callback_that_raises_kills_the_command(sandbox):
    with pytest.raises(ZeroDivisionError):
        sandbox.commands.run("echo $$ > /tmp/raised; echo go; exec sleep 6000", on_stdout=lambda _: 1 / 0)
    assert sandbox.commands.run("while kill -0 $(cat /tmp/raised); do sleep 0.1; done", timeout=120).exit_code == 0


def test_a_background_command_takes_input_and_signals_and_is_waited_for_later(sandbox):
    script = "trap 'echo caught; exit 7' USR1; read line; echo $$ $line; while :; do sleep 0.1; done"
    handle = sandbox.commands.run(script, background=True, stdin=True, check=False)
    assert handle.send_stdin("hello\n")
    assert next(iter(handle)) == ("stdout", f"{handle.pid} hello\n".encode())
    assert handle.send_signal(signal.SIGUSR1)
    result = handle.wait()
    assert (result.exit_code, result.stdout.endswith("caught\n")) == (7, True)
    assert not handle.send_signal(signal.SIGTERM)


def test_a_background_command_runs_on_while_nobody_reads(sandbox):
    handle = sandbox.commands.run("head -c 9M /dev/zero; touch /tmp/unread; sleep 6000", background=True, check=False)
    sandbox.commands.run("until test -e /tmp/unread; do sleep 0.1; done", timeout=300)
    handle.kill()
    assert handle.wait().exit_code == 137


def test_a_terminal_has_a_size_that_can_change(sandbox):
    handle = sandbox.commands.run(
        "stty size; read; while [[ $(stty size) = 10* ]]; do :; done; stty size", True, terminal=(10, 50)
    )
    assert next(iter(handle)).data.startswith(b"10 50")
    handle.resize(20, 60)
    handle.send_stdin("\n")
    assert handle.wait().stdout.endswith("20 60\r\n")


def test_threads_share_a_sandbox(sandbox):
    script = "touch /tmp/thread-{}; until [[ $(ls /tmp/thread-* | wc -l) = 4 ]]; do sleep 0.1; done; echo {}"
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: sandbox.commands.run(script.format(n, n), timeout=300), range(4))
    assert [result.stdout for result in results] == ["0\n", "1\n", "2\n", "3\n"]


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ([], {}, "argv"),
        ("true", {"timeout": -1}, "timeout"),
        ("true", {"envs": {"A=B": ""}}, "A=B"),
        ("echo \0", {}, "NUL"),
        ("echo \udcff", {}, "not valid text"),
    ],
)
def test_bad_arguments_name_their_cause(sandbox, command, options, cause):
    with pytest.raises(vmtool.InvalidArgumentException, match=cause):
        sandbox.commands.run(command, **options)


def test_a_misspelt_option_is_refused(sandbox):
    with pytest.raises(TypeError, match="no option 'env'.*envs"):
        sandbox.commands.run("true", env={})

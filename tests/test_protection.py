"""A dry run harms nothing, for root and other users, whatever the system denies."""

import contextlib
import importlib.util
import itertools
import json
import os
import pty
import select
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from conftest import JOBS, MEMFIT, ROOT

NOBODY = 65534
IS_ROOT = os.geteuid() == 0
COMPLETE = ["", "namespaces", "unprivileged", "unprivileged namespaces"]
# Without Landlock, an overlay in a user namespace is next.
USERS_OVERLAY = "unprivileged landlock"
# As on RHEL 8 with network namespaces off, and on gVisor. Only tracing is left.
TRACED = ["unprivileged landlock network-namespaces", "namespaces landlock seccomp-flags"]
PLAIN_FILES = """overwritten appended mapped truncated deleted linked weights by-child by-path by-descriptor
    by-proc kept/file old-run/a/b/c/d/e/f/checkpoint renamed/inner/file""".split()  # noqa: SIM905


class System:
    """Runs commands under the restrictions of some system, in a folder that its user owns."""

    def __init__(self, restrictions, base):
        self.restrictions = restrictions.split()
        self.drops_root = IS_ROOT and "unprivileged" in self.restrictions
        if not IS_ROOT and restrictions in COMPLETE[2:]:
            pytest.skip("the other cases already run unprivileged")
        self.base = base
        self.python = "/usr/bin/python3" if self.drops_root else sys.executable
        if not os.path.exists(self.python):
            pytest.skip("there is no Python that another user may run")
        self.memfit = installed_copy(base) if self.drops_root else MEMFIT
        self.temporary = base / "tmp"
        self.temporary.mkdir()
        for job in JOBS.glob("protection_*.py"):
            shutil.copy(job, base)
        self.hand_over(base)

    def hand_over(self, path):
        if self.drops_root:
            subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", path], check=True)

    def command(self, *command):
        return [sys.executable, JOBS / "protection_restrict.py", *self.restrictions, "--", *map(str, command)]

    def dry_run(self, *command, flags=()):
        return self.command(self.memfit, "dry-run", "--gpu", "t4", *flags, "--", *command)

    def options(self, **options):
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(self.base), "TMPDIR": str(self.temporary)}
        return {"cwd": self.base, "env": environment, "text": True, **options}

    def run(self, command, **options):
        return subprocess.run(command, capture_output=True, timeout=120, **self.options(**options))


def installed_copy(base):
    """A copy of memfit that another user may run, wherever it is installed."""
    program = MEMFIT.resolve()
    with open(program, "rb") as file:
        if file.read(4) != b"\x7fELF":
            program = next(Path(importlib.util.find_spec("memfit").origin).parent.glob("*/memfit"))
    shutil.copytree(ROOT / "python" / "memfit" / "_probe", base / "_probe")
    (base / "bin").mkdir()
    for file in [program, *program.parent.glob("*.so*")]:
        shutil.copy(file, base / "bin")
    return base / "bin" / program.name


@pytest.fixture
def system(request):
    # pytest's own folders are closed to other users, and too long for socket addresses.
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        yield System(request.param, Path(base))


def on_systems(*restrictions):
    return pytest.mark.parametrize("system", restrictions, indirect=True, ids=lambda text: text or "native")


def plant(folder):
    """Makes the files that protection_files.py changes."""
    work, elsewhere = folder / "work, a:b", folder / "elsewhere"
    mazes = [f"mazes/{n}/{a}/{b}/{c}" for n, a, b, c in itertools.product(range(12), "ab", "ab", "ab")]
    for name in [*PLAIN_FILES, *mazes, *(f"many/{'long-name-' * 8}{n}" for n in range(600))]:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(f"real {name}")
    elsewhere.mkdir()
    (elsewhere / "target").write_text("real")
    (work / "link-out").symlink_to(elsewhere / "target")
    with contextlib.closing(sqlite3.connect(work / "runs.db")) as database:
        database.executescript("create table runs(step); insert into runs values (1);")
    os.utime(work / "kept", (1, 1))
    return work, elsewhere


def fingerprint(*roots):
    def describe(path):
        status = path.lstat()
        times = (status.st_mtime_ns, status.st_ctime_ns)
        return status.st_mode, status.st_ino, status.st_nlink, times, path.is_file() and path.read_bytes()

    return {path: describe(path) for root in roots for path in [root, *root.rglob("*")]}


def skip_if_refused(system, result):
    if system.restrictions == USERS_OVERLAY.split() and "--unprotected" in result.stderr:
        pytest.skip("this machine allows no overlay in a user namespace")


@on_systems(*COMPLETE, USERS_OVERLAY, *TRACED)
@pytest.mark.quick
def test_the_job_sees_its_writes_and_the_real_files_do_not(system):
    outputs = []
    for name, wrap in [("twin", system.command), ("real", system.dry_run)]:
        work, elsewhere = plant(system.base / name)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, contextlib.ExitStack() as stack:
            in_memory = Path(f"{folder}.data")
            in_memory.write_text("real")
            stack.callback(in_memory.unlink)
            system.hand_over(in_memory)
            system.hand_over(system.base / name)
            before = fingerprint(system.base / name, in_memory)
            extent = "some" if system.restrictions == USERS_OVERLAY.split() else "all"
            job = [system.python, system.base / "protection_files.py", elsewhere, in_memory, extent]
            result = system.run(wrap(*job), cwd=work)
            skip_if_refused(system, result)
            assert result.returncode == 0, result.stderr
            assert (fingerprint(system.base / name, in_memory) == before) == (name == "real")
        outputs.append(result.stdout.splitlines())
    assert outputs[1] == outputs[0]
    assert not list(system.temporary.iterdir())


@on_systems(*COMPLETE)
def test_writes_work_exactly_where_the_user_may_write(system):
    name = system.base.name + ".junk"
    folders = ["/", "/dev/shm", "/etc", "/tmp", "/usr/lib", "/var/tmp"]
    check = f"for d in {' '.join(folders)}; do %s 2> /dev/null && echo $d; done; true"
    allowed = system.run(system.command("/bin/sh", "-c", check % "test -w $d"))
    written = system.run(system.dry_run("sh", "-c", check % f"mkdir $d/{name}"))
    assert "/tmp" in allowed.stdout
    assert written.stdout == allowed.stdout, written.stderr
    assert not any(Path(folder, name).exists() for folder in folders)


@on_systems("", "unprivileged", USERS_OVERLAY)
def test_mounts_inside_the_working_folder_are_private_too(system):
    # The mounts live in a namespace of the test's own.
    unshare = ["/usr/bin/unshare", "--mount"]
    if system.drops_root or not IS_ROOT:
        unshare.append("--map-root-user")
    if system.run(system.command(*unshare, "true")).returncode != 0:
        pytest.skip("this machine allows no mount namespace")
    script = """
        mkdir 'a disk'; mount -t tmpfs none 'a disk'
        for file in beside mounted source 'a disk/file'; do echo real > "$file"; done
        mount --bind source mounted
        "$0" dry-run --gpu t4 -- sh -ec 'echo junk | tee beside mounted a*/file; cat beside mounted a*/file'
        cat beside mounted a*/file
    """
    result = system.run(system.command(*unshare, "sh", "-ec", script, system.memfit))
    skip_if_refused(system, result)
    assert result.stdout.split() == ["junk"] * 4 + ["real"] * 3, result.stderr
    assert (system.base / "beside").read_text() == (system.base / "source").read_text() == "real\n"


@on_systems(*COMPLETE, USERS_OVERLAY, *TRACED)
def test_the_job_reaches_itself_and_other_servers_only_when_allowed(system):
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = [system.python, "protection_network.py", server.getsockname()[1]]
        closed = system.run(system.dry_run(*job))
        skip_if_refused(system, closed)
        assert closed.stdout == "rendezvous works\n", closed.stderr
        assert "ConnectionRefusedError" in closed.stderr
        assert "--allow-network" in closed.stderr
        assert not select.select([server], [], [], 0)[0]

        connect = f"import socket; socket.create_connection({server.getsockname()})"
        opened = system.run(system.dry_run(system.python, "-c", connect, flags=["--allow-network"]))
        assert opened.returncode == 0, opened.stderr
        assert "other uploads cannot be blocked" in opened.stderr


@on_systems("", "namespaces")
def test_checkpoints_loader_workers_and_a_rendezvous_work(system):
    checkpoints = [system.base / "model.pt", system.base / "model.safetensors"]
    for checkpoint in checkpoints:
        checkpoint.write_text("weeks of training")
    before = fingerprint(*checkpoints)
    result = system.run(system.dry_run(sys.executable, "protection_torch.py"))
    assert (result.returncode, result.stdout) == (0, "saved and loaded\n"), result.stderr
    assert fingerprint(*checkpoints) == before


@on_systems(*TRACED)
def test_protection_by_tracing_says_so(system):
    result = system.run(system.dry_run("sh", "-c", "echo junk > file; cat file"))
    assert result.stdout == "junk\n" and "protected by seccomp and ptrace" in result.stderr
    assert not (system.base / "file").exists()


@on_systems("namespaces ptrace", "namespaces landlock ptrace")
def test_without_kernel_protection_a_run_needs_consent(system):
    job = ["sh", "-c", "echo junk > file; cat file"]
    refused = system.run(system.dry_run(*job))
    assert (refused.returncode, refused.stdout) == (125, "")
    assert "--unprotected" in refused.stderr

    still_open = system.run(system.dry_run(*job, flags=["--unprotected"]))
    assert (still_open.returncode, still_open.stdout) == (125, "")
    assert "--allow-network" in still_open.stderr

    allowed = system.run(system.dry_run(*job, flags=["--unprotected", "--allow-network"]))
    assert (allowed.returncode, allowed.stdout) == (0, "junk\n"), allowed.stderr
    assert "real files" in allowed.stderr
    assert (system.base / "file").exists()


@on_systems("network-namespaces ptrace")
def test_where_the_network_cannot_be_closed_a_run_needs_consent(system):
    job = ["sh", "-c", "echo junk > file; cat file"]
    refused = system.run(system.dry_run(*job))
    if "--unprotected" in refused.stderr:
        pytest.skip("this machine allows no overlay")
    assert (refused.returncode, refused.stdout) == (125, "") and "--allow-network" in refused.stderr
    assert system.run(system.dry_run(*job, flags=["--allow-network"])).stdout == "junk\n"
    assert not (system.base / "file").exists()


@on_systems("", "namespaces", *TRACED)
def test_abstract_sockets_reach_only_the_job_itself(system):
    script = """if True:
        import socket, sys
        own = socket.socket(socket.AF_UNIX)
        own.bind("")
        own.listen()
        for name in (own.getsockname(), "\\0" + sys.argv[1]):
            print(socket.socket(socket.AF_UNIX).connect_ex(name) == 0)
    """
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("\0" + system.base.name)
        server.listen()
        result = system.run(system.dry_run(system.python, "-c", script, system.base.name))
    assert result.stdout.split() == ["True", "False"], result.stderr


@on_systems("unprivileged", USERS_OVERLAY, *TRACED)
def test_a_value_is_set_in_another_users_file(system):
    if not system.drops_root:
        pytest.skip("only root can make a file for another user")
    (system.base / "theirs").mkdir()
    (system.base / "theirs/a.yaml").write_text("size: 1\n")
    result = system.run(system.dry_run("cat", "theirs/a.yaml", flags=["--set", "theirs/a.yaml:size=2"]))
    skip_if_refused(system, result)
    assert (result.stdout, (system.base / "theirs/a.yaml").read_text()) == ("size: 2\n", "size: 1\n"), (
        result.stderr
    )


@on_systems("", "ptrace", "landlock")
@pytest.mark.parametrize("before", ["", "cat /dev/zero > /tmp/filler;"], ids=["fills", "full"])
def test_a_full_disk_is_named_and_the_job_is_not_blamed(system, before):
    # Every temporary folder is the same small disk, in a namespace of the test's own.
    unshare = ["/usr/bin/unshare", "--mount", *["--map-root-user"] * (not IS_ROOT)]
    if system.run(system.command(*unshare, "true")).returncode != 0:
        pytest.skip("this machine allows no mount namespace")
    if str(system.memfit).startswith(("/tmp/", "/var/tmp/", "/dev/shm/")):
        pytest.skip("memfit is in a temporary folder, which the small disk would hide")
    script = f"""
        mount -t tmpfs -o size=4m none /tmp; mount --bind /tmp /var/tmp; mount --bind /tmp /dev/shm
        cd /; {before} TMPDIR=/tmp "$0" fit --json --gpu t4 -- sh -c 'cat /dev/zero > /tmp/log 2> /dev/null'
    """
    result = system.run(system.command(*unshare, "sh", "-c", script, system.memfit))
    assert (result.returncode, json.loads(result.stdout)["error"]["code"]) == (4, "disk-full"), result.stderr
    assert "TMPDIR" in result.stderr and "--unprotected" not in result.stderr


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@on_systems("", "namespaces")
@pytest.mark.parametrize("ending", ["exit", "SIGINT", "SIGTERM", "SIGKILL", "SIGKILL to the group"])
def test_no_process_and_no_scratch_file_is_left(system, ending):
    script = "echo junk > file; (setsid sh -c 'echo $$; exec sleep 300' &); read line"
    options = system.options(stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    with subprocess.Popen(system.dry_run("sh", "-c", script), **options) as run:
        daemon = Path("/proc", run.stdout.readline().strip(), "stat")
        assert daemon.exists()
        if ending == "exit":
            print(file=run.stdin, flush=True)
        else:
            send = os.killpg if "group" in ending else os.kill
            send(run.pid, getattr(signal, ending.split()[0]))
        assert (run.wait(30) == 0) == (ending == "exit")
        assert eventually(lambda: not daemon.exists() and not list(system.temporary.iterdir()))
    assert not (system.base / "file").exists()


@on_systems("", "namespaces")
def test_a_terminal_gives_the_job_its_input_and_one_interrupt(system):
    script = """if True:
        import signal, time
        interrupts = []
        signal.signal(signal.SIGINT, lambda *_: interrupts.append(1))
        print("got", input(), open("/dev/tty").isatty(), flush=True)
        while not interrupts:
            time.sleep(0.01)
        time.sleep(0.5)
        print("interrupts", len(interrupts), "end")
    """
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *system.dry_run(system.python, "-c", script)]
    with subprocess.Popen(command, **system.options(stdin=theirs, stdout=theirs, stderr=theirs)) as run:
        os.close(theirs)
        screen = b""
        try:
            for keys, awaited in [(b"hello\n", b"got hello True"), (b"\x03", b" end")]:
                os.write(ours, keys)
                while awaited not in screen:
                    assert select.select([ours], [], [], 30)[0], screen
                    screen += os.read(ours, 1024)
            assert b"interrupts 1 end" in screen
            assert run.wait(30) == 0
        finally:
            run.kill()
            os.close(ours)

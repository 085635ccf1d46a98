"""Changes the files in the working folder in many ways, and prints all that it then sees.

A protected run must print what a real run on a twin folder prints. Arguments: a folder elsewhere,
a file in /dev/shm, and `all` to add what an overlay in a user namespace cannot do.
"""

import ctypes
import errno
import importlib.util
import mmap
import os
import random
import shutil
import socket
import sqlite3
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SYS_RENAMEAT, AT_FDCWD = 264, -100
elsewhere, in_memory, everything = Path(sys.argv[1]), Path(sys.argv[2]), "all" in sys.argv[3:]
start = Path.cwd()


def show(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = Path(entry.path)
        mode = path.lstat().st_mode
        assert entry.is_dir(follow_symlinks=False) == stat.S_ISDIR(mode)
        contents = path.read_bytes()[:40] if stat.S_ISREG(mode) else entry.is_symlink()
        print(os.path.relpath(path), stat.filemode(mode), contents)
        if stat.S_ISDIR(mode):
            show(path)


def shell(script, **options):
    result = subprocess.run(["/bin/sh", "-ec", script], capture_output=True, text=True, **options)
    print(result.returncode, result.stdout, result.stderr)


def write_files():
    Path("overwritten").write_text("junk")
    with open("appended", "a") as file:
        file.write("junk")
    with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:2] = b"ZZ"
    os.truncate("truncated", 3)
    os.unlink("deleted")
    os.link("linked", "second name")
    Path("second name").write_text("through a hard link")
    Path("link-out").write_text("through a link")
    (elsewhere / "new").write_text("junk")
    with open(in_memory, "r+") as file:
        file.write("ZZ")
    print((elsewhere / "target").read_text(), sorted(os.listdir(elsewhere)), in_memory.read_text())
    # safetensors renames without libc's wrapper.
    Path("partial").write_text("new weights")
    assert ctypes.CDLL(None).syscall(SYS_RENAMEAT, AT_FDCWD, b"partial", AT_FDCWD, b"weights") == 0
    with tempfile.TemporaryFile(dir=".") as file:
        file.write(b"junk")
    with sqlite3.connect("runs.db") as database:
        database.execute("pragma journal_mode=wal")
        database.execute("insert into runs values (2)")
    print(database.execute("select * from runs").fetchall())
    database.close()
    shell("echo junk > by-child; cat by-child; echo seen > /dev/stdout; echo > /dev/null", env={})


def change_attributes():
    os.chmod("by-path", 0o600)
    os.utime("by-path", (1, 1))
    with open("by-descriptor") as file:
        os.fchmod(file.fileno(), 0o640)
        os.utime(file.fileno(), (2, 2))
    with open("by-proc") as file:
        os.chmod(f"/proc/self/fd/{file.fileno()}", 0o604)
    os.utime("link-out", (3, 3), follow_symlinks=False)
    os.chmod("kept", 0o700)
    print([os.lstat(name).st_mtime for name in ("by-path", "by-descriptor", "link-out")])


def use_new_files():
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(start / "kept"))
    print(importlib.util.find_spec("generated"))
    Path("kept/generated.py").write_text("value = 7")
    print(importlib.import_module("generated").value)
    os.makedirs("fresh/deep")
    Path("fresh/tool").write_text('#!/bin/sh\ncat "$(dirname "$0")/../kept/file"')
    os.chmod("fresh/tool", 0o755)
    shell("cd fresh/deep; ../tool; cp /bin/echo .; ./echo ran; mkfifo pipe; echo piped > pipe & cat pipe")
    os.chdir("fresh/deep")
    print(Path.cwd().relative_to(start), Path("../../kept/file").read_text())
    address = str(start / ("s" * (100 - len(str(start)))))
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(address)
        server.listen()
        client.connect(address)
    os.unlink(address)
    os.chdir(start)


def remove_folders():
    shutil.rmtree("old-run")
    os.mkdir("old-run")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: Path(f"many/new-{number}").touch(), range(200)))
    print(len(os.listdir("many")))
    shell("find many -name '*1' -delete; ls many | wc -l; rm -r many")


def change_at_random():
    choices = random.Random(0)
    operations = [
        lambda a, b: a.write_text(str(b)),
        lambda a, b: a.read_text(),
        lambda a, b: a.mkdir(),
        lambda a, b: a.rmdir(),
        lambda a, b: a.unlink(),
        lambda a, b: a.chmod(0o750),
        lambda a, b: a.symlink_to(b.name),
        lambda a, b: sorted(os.listdir(a)),
        lambda a, b: a.rename(b),
        lambda a, b: a.rename(b),
    ]
    for maze in sorted(Path("mazes").iterdir()):
        for _ in range(100):
            paths = [maze.joinpath(*choices.choices("abc", k=choices.randint(1, 3))) for _ in "ab"]
            try:
                print(*paths, choices.choice(operations)(*paths))
            except OSError as error:
                # With two faults in one call, either may be reported.
                print(*paths, "failed", error.errno == errno.EXDEV)


write_files()
change_attributes()
use_new_files()
remove_folders()
if everything:
    os.chdir("renamed/inner")
    os.rename(start / "renamed", start / "fresh/moved")
    Path("written").write_text("after the move")
    print(Path.cwd().relative_to(start), sorted(os.listdir()))
    os.chdir(start)
    change_at_random()
show(".")

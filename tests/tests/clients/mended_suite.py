#!/usr/bin/python3
"""Runs rdma-core-tests, which is beside this file, on a suite that reads each message before it posts the buffer again."""

import re
import runpy
import sys
from pathlib import Path

REPOST_AND_READ = re.compile(r"^( +\S*post_recv\(.*\n)( +msg_received = .*\n)", re.MULTILINE)

runner = runpy.run_path(str(Path(__file__).with_name("rdma-core-tests")))["main"].__globals__
install = runner["install"]


def install_mended(root: Path) -> None:
    install(root)
    for file in (root / "tests").glob("*utils.py"):
        file.write_text(REPOST_AND_READ.sub(r"\2\1", file.read_text()))


runner["install"] = install_mended
sys.exit(runner["main"]())

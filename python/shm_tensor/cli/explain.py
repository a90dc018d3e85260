"""shm-tensor explain: who waits for whom, and why?"""

import argparse
import errno
import gc
import json
from pathlib import Path

from .._explain.folder import TIMELINE, ask_and_read, is_record_name, read_folder
from .._explain.report import as_json, as_lines, make_report
from .._explain.run import Run
from .._explain.timeline import write_timeline
from .output import print_line


def run(arguments: argparse.Namespace) -> int:
    # A large job's records are millions of objects in no cycle, which each collection would walk.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _explain(arguments)
    finally:
        if was_collecting:
            gc.enable()


def _explain(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.folder)
    timeline = Path(arguments.timeline or folder / TIMELINE)
    records, notes = (ask_and_read if arguments.ask else read_folder)(folder, timeline)
    report = make_report(Run(records), notes)
    if records:
        try:
            if is_record_name(timeline.name):
                raise FileExistsError(errno.EEXIST, "that name is a record's")
            write_timeline(report.run, timeline)
            report.timeline = str(timeline)
        except OSError as error:
            why = f"The timeline was not written to {timeline}: {error.strerror}"
            report.notes.insert(0, f"{why}. Choose another place with --timeline.")
    if arguments.json:
        print(json.dumps(as_json(report), indent=2))
    else:
        for line in as_lines(report):
            print_line(line)
    return 0 if report.is_healthy else 1

"""Reports the lines of a requirements file and of those that it names, as pip parses them."""

import importlib
import json
import resource
import sys
from typing import Any

_KEPT = ("index_url", "extra_index_urls", "find_links", "trusted_hosts", "no_index")
_MOST_MEMORY = 1 << 30


class LateSession:
    """pip's network session, made only for a file that has a URL, as that takes time."""

    def get(self, url: str) -> Any:
        command = importlib.import_module("pip._internal.commands").create_command("install")
        return command._build_session(command.parse_args([])[0]).get(url)


def read(name: str, *, constraint: bool) -> list[dict[str, Any]]:
    files = importlib.import_module("pip._internal.req.req_file")
    parse = files.get_line_parser(None)

    def parse_and_keep(line: str) -> Any:
        text, options = parse(line)
        options.parts = [part.strip() for part in files.break_args_options(line)]
        return text, options

    return [
        {
            "file": line.filename,
            "number": line.lineno,
            "is_constraint": line.constraint,
            "text": line.opts.parts[0],
            "options": line.opts.parts[1],
            "editables": line.opts.editables,
            "config": line.opts.config_settings or {},
            **{key: getattr(line.opts, key) for key in _KEPT},
        }
        for line in files.RequirementsFileParser(LateSession(), parse_and_keep).parse(
            name, constraint
        )
    ]


if __name__ == "__main__":
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    try:
        report: dict[str, Any] = {"lines": read(sys.argv[1], constraint=sys.argv[2] == "True")}
    except MemoryError:
        report = {"error": "it is too large, or has no end."}
    except Exception as error:
        report = {"error": " ".join(str(error).split())}
    print("\ntorch-ext-build:" + json.dumps(report))

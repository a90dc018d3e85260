"""A shell with an activated venv, in which the manual's commands run as they are written."""

from backend.standins import write_script
from backend.support import TOOLS, run


class Shell:
    def __init__(self, venv, cwd, env):
        """`env` must have a PATH. The venv needs a pip that it can import."""
        self.venv, self.cwd, self.env = venv, cwd, dict(env)
        # Without these, a bare `pip` would be another environment's, and install there.
        self.add_command("pip", "pip")
        write_script(venv.root / "bin/uv", f'exec "{TOOLS / "uv"}" "$@"')

    def add_command(self, name, module):
        write_script(self.venv.root / "bin" / name, f'exec "{self.venv.python}" -m {module} "$@"')

    def run(self, text, **how):
        """Run the lines, and fail at the first that fails. Background jobs end with the shell."""
        start = [
            "set -eo pipefail",
            "trap 'for job in $(jobs -p); do kill $job; done' EXIT",
            f'. "{self.venv.root}/bin/activate"',
        ]
        return run("bash", "-c", "\n".join([*start, text]), cwd=self.cwd, env=self.env, **how)

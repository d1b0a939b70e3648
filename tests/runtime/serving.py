import contextlib
import re

from tests.helpers import Process, wait_for

COMMAND = "import sys; from classifiers_runtime.server.command import main; sys.exit(main())"


@contextlib.contextmanager
def serving(file, folder, *options):
    """Starts `classifiers-serve` on loopback. Gives the process and its URL."""
    process = Process(["-c", COMMAND, file, "--port", 0, *options], folder / "server.log")
    with contextlib.closing(process):
        wait_for(lambda: "http://" in process.output or process.popen.poll() is not None)
        url = re.search(r"http://\S+", process.output)
        assert url, process.output
        yield process, url[0]

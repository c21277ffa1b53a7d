"""The export process."""

import os
import threading

from sightserve.engines import pipes
from sightserve.engines.errors import StartupError


def main() -> None:
    inbound, outbound = pipes.become_child()
    job = pipes.receive(inbound)

    def end_with_parent() -> None:
        os.read(inbound.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    from sightserve.engines.onnx.export.folder import write_folder  # slow, so only once we can be stopped

    try:
        write_folder(*job)
    except StartupError as error:
        pipes.send(outbound, error)
    except OSError as error:
        pipes.send(outbound, StartupError(f"The export failed: {error}."))
    else:
        pipes.send(outbound, True)


main()

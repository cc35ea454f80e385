"""`python -m polyenc.api.child PARENT_PID COMMAND ...`: a command that does not outlive the program that called it."""

import sys

from polyenc.cli import main
from polyenc_core.processes import die_with_parent

if __name__ == "__main__":
    # Not in `preexec_fn`: that would fork the caller, with its threads and its libraries' fork handlers.
    die_with_parent(int(sys.argv[1]))
    sys.exit(main(sys.argv[2:]))

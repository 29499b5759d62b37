import sys

from draftwire_cli.launch.lifecycle import late_flags
from draftwire_cli.main import main

main([*sys.argv[1:], *late_flags()])

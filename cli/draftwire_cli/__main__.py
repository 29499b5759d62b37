import sys

from draftwire_cli.launch.lifecycle import attach_to_parent
from draftwire_cli.main import main

main([*sys.argv[1:], *attach_to_parent()])

from draftwire_cli.main import main

main()

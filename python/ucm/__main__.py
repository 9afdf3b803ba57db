from ucm._cli.main import main

main()

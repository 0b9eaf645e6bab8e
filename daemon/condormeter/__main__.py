from condormeter.cli.main import main

main()
